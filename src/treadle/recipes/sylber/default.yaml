# The small encoder, from scratch, on a CPU. The learning rates follow the encoder: see docs/sylber.md.
build: treadle.recipes.sylber.build
predict: treadle.recipes.sylber.predict.predict
batch_size: 8
optimizer: {name: adamw, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup: 0.05}
clip_norm: 5
compile: false
eval_every: 300
log_every: 100
model: {merge_spread: 0.5}
data: {crop: 2.5}
stages:
  - {steps: 1200}
  - {steps: 300, model.own_segments: true}
