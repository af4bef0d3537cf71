# Real footage on a CPU: larger frames and finer tokens.
defaults: [/ipad/default@_here_, _self_]
steps: 1500
optimizer: {lr: 2e-3}
model: {width: 32, depths: [1, 2], decoder: [32]}
data: {size: [64, 96]}
