# Signs off TensorFlow installs. Copy this file and list yours: each is a shell line that starts a
# Python with NumPy and TensorFlow. An empty line is the Python that runs gemmlab.
studies: [placement, matmul]
installs:
  this: ""
  # module: module load TensorFlow/2.5.0 && python
  # conda: conda run -n tf python
  # container: apptainer exec --nv tf.sif python
placement:
  # Each build obeys one of the two switches. These show which.
  envs:
    plain: {}
    disable-mkl: {TF_DISABLE_MKL: 1}
    onednn-opts-0: {TF_ENABLE_ONEDNN_OPTS: 0}
    onednn-opts-1: {TF_ENABLE_ONEDNN_OPTS: 1}
  onednn: [default, off]
matmul:
  dtypes: [f32, f64]
  shapes: [256, 1024]
