# Do Intel and AMD nodes give the same bits, and what would make them? One x86 machine is enough:
# the other CPUs are emulated. Needs qemu-x86_64 (Debian's qemu-user), and the mkl extra for oneMKL.
studies: [precision]
parts: [bits, recipe]
emulate: [Haswell, EPYC-Milan]
backends: [mkl, numpy, tensorflow]   # TensorFlow takes about a minute to import under emulation
dtypes: [f32, f64]
shapes: [300, 32x32x16384]
devices: cpu
onednn: default
threads: default
timeout: 300
