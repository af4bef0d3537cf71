tokenizer_conf:
  unk_symbol: <unk>
  split_with_space: true
model: Paraformer
encoder: SANMEncoder
encoder_conf:
  input_layer: pe
  normalize_before: true
  sanm_shfit: 0
  selfattention_layer_type: sanm
  output_size: 16
  attention_heads: 2
  linear_units: 24
  num_blocks: 2
  kernel_size: 11
  dropout_rate: 0.1
  attention_dropout_rate: 0.0
decoder: ParaformerSANMDecoder
predictor: CifPredictorV2
predictor_conf:
  l_order: 1
  r_order: 1
  threshold: 1.0
  smooth_factor: 1.0
  noise_threshold: 0
  idim: 16
  tail_threshold: 0.45
frontend: WavFrontend
tokenizer: CharTokenizer
model_conf:
  share_embedding: false
  predictor_bias: 1
  ctc_weight: 0.3
  predictor_weight: 1.0
  sampling_ratio: 0.4
  lsm_weight: 0.1
  length_normalized_loss: true
decoder_conf:
  normalize_before: true
  sanm_shfit: 0
  attention_heads: 2
  linear_units: 24
  num_blocks: 2
  att_layer_num: 2
  kernel_size: 11
  dropout_rate: 0.1
  self_attention_dropout_rate: 0.0
  src_attention_dropout_rate: 0.0
frontend_conf:
  fs: 16000
  window: hamming
  frame_length: 25
  frame_shift: 10
  snip_edges: true
  upsacle_samples: true
  lfr_m: 7
  lfr_n: 6
  n_mels: 20
  dither: 1.0
normalize: null
