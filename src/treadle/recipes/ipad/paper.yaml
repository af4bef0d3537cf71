# The published shape and training, for a GPU: 263,478,713 parameters.
defaults: [/ipad/default@_here_, _self_]
steps: null
epochs: 50
batch_size: 8
optimizer: {name: adam, lr: 1e-4, weight_decay: 0}
schedule: {name: constant, warmup: 0}
clip_norm: null
eval_every: 5 epochs
model:
  frames: 16
  patch: [4, 4, 4]
  width: 96
  depths: [2, 2, 6, 2]
  heads: 3
  window: [2, 7, 7]
  drop_path: 0.2
  phases: 200
  phase_hidden: [4096, 2048]
  mem_dim: 2000
  decoder: [256, 256, 128, 96]
  background: false
  entropy_weight: 0.0002
  phase_weight: 0.02
  motion: 0
  region: 0
  smoothing: 1
  period_window: 5
data: {size: [256, 256], colour: true}
