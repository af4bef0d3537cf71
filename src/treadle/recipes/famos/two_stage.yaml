# The default preset, and then a mixture with the objects of data.train, from its weights.
defaults: [/famos/default@_here_, _self_]
stages:
  - {steps: 1400, data.procedural: 1}
  - {steps: 700, optimizer.lr: 3e-3}
