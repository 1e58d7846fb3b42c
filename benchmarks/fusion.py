"""Report which patterns fuse with oneDNN off and on, and the fusion speedup of MatMul + Tanh."""

import tempfile

import gemmlab
from gemmlab import formatting

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output_directory:
        activations = "Relu,Relu6,LeakyRelu,Tanh,Sigmoid"
        run = gemmlab.run_study(
            "fusion", out=output_directory, devices="cpu", activations=activations, modes="graph"
        )
    print(*run.findings.message[run.findings.code == "fusion-count"], sep="\n")
    comparisons = run.speedups.query("axis == 'fusing'")
    for _, row in comparisons.query("op == 'MatMul' and activation == 'Tanh'").iterrows():
        speedup = formatting.format_ratio(row.speedup, row.speedup_low, row.speedup_high)
        print(f"MatMul + Tanh, oneDNN {row.onednn}: {speedup}, {row.verdict}")
    for fusion, speedups in comparisons.groupby("fusion").speedup:
        print(
            f"fusion {fusion}: median {speedups.median():.2f}x, "
            f"from {speedups.min():.2f}x to {speedups.max():.2f}x over {len(speedups)} patterns"
        )
    print(f"failed rows: {(run.results.status == 'failed').sum()}")
