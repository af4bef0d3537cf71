# A small model, sized for three minutes of one CPU core. Without data.train or data.root, on a generated line.
build: treadle.recipes.ipad.build
predict: treadle.recipes.ipad.predict.predict
steps: 1600
batch_size: 8
optimizer: {name: adamw, lr: 4e-3, weight_decay: 0.01}
schedule: {name: cosine, warmup: 0.05}
clip_norm: 1
log_every: 100
eval_every: 2000
