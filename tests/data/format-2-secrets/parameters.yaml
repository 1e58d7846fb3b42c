studies: [matmul]
backends: [numpy]
devices: [cpu]
dtypes: [f32]
shapes: [8, 16]
budget: 0.02
ceilings: false
installs:
  - true --token hashed1in2line && true clear3in4line && "$TEST_PYTHON"
envs:
  plain: {}
  hub: {HF_TOKEN: hashed5in6envs, MYSQL_PW: clear7in8envs, OMP_NUM_THREADS: 1}
