# The published Paraformer-large: 220 million parameters with its 8,404 tokens.
defaults: [default, _self_]
model:
  width: 512
  heads: 4
  hidden: 2048
  encoder_blocks: 50
  decoder_blocks: 16
  kernel: 11
  bins: 80
  lfr_m: 7
  lfr_n: 6
  dropout: 0.1
  attention_dropout: 0.1
  ctc_weight: 0.0
  sampling_ratio: 0.75
  per_token: true
data:
  augment: {speed: 0.1, tempo: 0, colour: 0, frequency_masks: 1, frequency_width: 0.375, time_masks: 1, time_width: 72}
epochs: 150
batch_length: 25000
optimizer: {name: adam, lr: 5.0e-4}
schedule: {name: inverse_sqrt, warmup: 30000}
clip_norm: 5.0
eval_every: 5000
keep: {best: 10, metric: val/cer}
