# A small model on procedural objects, sized for a CPU. The defaults of model.* and data.* are in settings.py.
build: treadle.recipes.famos.build
predict: treadle.recipes.famos.predict.predict
steps: 1400
batch_size: 8
optimizer: {name: muon, lr: 8e-3, weight_decay: 0.02, betas: [0.9, 0.99], iterations: 5}
schedule: {name: linear, warmup: 0.03}
clip_norm: 1.0
precision: fp32
eval_every: 500
data:
  # All but table and washing_machine, which show how the model does on a kind of object that it never saw.
  families: [hinged_cabinet, drawer_cabinet, combo_cabinet, triple_cabinet, stacked_cabinet, door, box, laptop, oven,
    bucket, eyeglasses, scissors, trash_can, trolley]
