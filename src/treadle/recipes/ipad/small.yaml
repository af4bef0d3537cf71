# Real footage on a CPU: larger frames, finer tokens, and an error that is mostly that of motion.
defaults: [/ipad/default@_here_, _self_]
steps: 2000
optimizer: {lr: 2e-3}
model: {width: 32, depths: [1, 2], decoder: [32], motion: 0.8, region: 8}
data: {size: [64, 96]}
