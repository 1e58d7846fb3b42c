# Every study.
studies: [matmul, placement, precision, fusion, autotune, large_tensors]
matmul:
  dtypes: [f32, f16, bf16, tf32, f64]
  shapes: [64, 256, 1024, 2048, 2048x1x2048, 64x8x256@256x256]
  gpu_shapes: [4096, 8192]
  modes: [eager, graph, xla]
  onednn: [default, on, off]
  backends: [tensorflow, numpy]
  budget: 0.25
