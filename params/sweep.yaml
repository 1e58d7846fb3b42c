# Sizes in fine steps, which show alignment and tile cliffs.
studies: [matmul]
dtypes: [f32]
shapes: {from: 1000, to: 1100, step: 4}
onednn: [off, on]
budget: 0.3
