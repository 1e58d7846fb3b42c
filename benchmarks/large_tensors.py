"""Report each library's outcome and peak memory around k = 2^31, and its index width."""

import tempfile

import gemmlab
from gemmlab.studies.large_tensors.findings import format_labels, get_op_results, get_probe_details

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output_directory:
        run = gemmlab.run_study("large_tensors", out=output_directory, devices="cpu", limits="k")
    for result, name in format_labels(get_op_results(run, "MatMul")).items():
        if (details := get_probe_details(result)).peak_bytes:
            cost = f"{result.evidence.first_call:.2f} s, {details.peak_bytes / 2**30:.2f} GiB"
            print(f"{name}, {details.size_label}: {details.outcome}, {cost}")
    print(*run.findings.message[run.findings.code == "index-width"], sep="\n")
