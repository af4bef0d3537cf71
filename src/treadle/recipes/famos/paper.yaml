# The published sizes and training. The authors used four 40 GB GPUs.
build: treadle.recipes.famos.build
predict: treadle.recipes.famos.predict.predict
seed: 7
batch_size: 128
micro_batch: 4
optimizer: {name: adamw, lr: 3e-5, betas: [0.95, 0.999], eps: 1e-8, weight_decay: 1e-6}
schedule: {name: one_cycle, warmup: 0.005, start: 0.01, final: 0.0001}
clip_norm: 1.0
eval_every: 400
save_every: 500
keep: {last: 1, best: 1, every: 8000}
stages:
  - {steps: 50000, data.procedural: 1}
  - {steps: 80000}
model:
  width: 768
  layers: 6
  heads: 12
  expansion: 4
  octaves: 10
  features: 448
  neighbours: 30
  align: false
  locality: false
  voting: false
  balance: 0
  loss: {span: 1}
data:
  procedural: 0.5
  states: [0.1, 0.3, 0.3, 0.3]
  points: 2048
  cloud: 30000
  resolution: 192
  tries: 10
  val_points: 2048
  val_resolution: 256
