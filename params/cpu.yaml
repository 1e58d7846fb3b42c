# TensorFlow on this CPU against the libraries that you might use instead.
# A backend that is not installed is skipped: `make report PARAMS=cpu EXTRAS=mkl,torch` has them all.
studies: [matmul]
devices: [cpu]
backends: [tensorflow, numpy, mkl, torch]
onednn: [default, on, off]
dtypes: [f32, f64, f16, bf16]
shapes: [64, 256, 1024, 2048, 4096x1x4096, 64x8x256@256x256]
budget: 0.3
