"""Which launch commands and variables are stored, and what is redacted from a worker's output."""

import base64
import json
import sys
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmlab.params.redaction import Redactor
from gemmlab.params.schema import Params
from gemmlab.params.secrets import mask_parameters, reveal_secrets

ORDINARY_COMMANDS = [
    "/opt/tf-2.5/bin/python",
    "/nix/store/9f3kq0w8zzx1-python3-3.11.9/bin/python3.11",
    "/opt/My Python/bin/python",
    "~/venvs/tf/bin/python -X dev -u",
    ".venv/bin/python",
    "module purge && module load GCC/12.3.0 TensorFlow/2.13.0-foss-2023a && python",
    "ml TensorFlow; python3",
    "source /etc/profile.d/modules.sh && . ~/tf/bin/activate && python",
    "source /opt/conda/bin/activate tf && python",
    'eval "$(conda shell.bash hook)" && conda activate tf && python',
    "conda run --no-capture-output -n tf-2.5 python",
    "micromamba run -p /opt/envs/tf python",
    "uv run --project /srv/project python",
    "spack load py-tensorflow@2.16%gcc@12 && python",
    "apptainer exec --nv -B /scratch:/scratch tf.sif python",
    "docker run -i --rm --gpus all -e CUDA_VISIBLE_DEVICES tensorflow/tensorflow:latest-gpu python",
    "docker run -i --env=OMP_NUM_THREADS=4 -v $PWD:/w nvcr.io/nvidia/tensorflow:25.01-py3 python",
    "podman run -i --device nvidia.com/gpu=all tensorflow python",
    "tf25-python",
    "/data/hf_datasets_cache_2024/bin/python",
    "conda run --cwd /w -n tf python",
    "uv run --extra gpu --with tensorflow==2.16.1 --with 'jax[cuda]>=0.4' python",
    "source /opt/intel/oneapi/setvars.sh intel64 && taskset 0xFF numactl -i all python",
    "srun --cpu-bind cores --hint=nomultithread -J bench --export=ALL --jobid 1234567 python",
    "srun --container-image=nvcr.io#nvidia/tensorflow:24.01-tf2-py3 python",
    "mpirun -np 1 --bind-to core --map-by socket python",
    "apptainer exec --writable-tmpfs --overlay o.img:ro docker://nvcr.io/nvidia/tf:24.01 python",
    "docker run -i --net host -m 8g --ulimit stack=67108864 --gpus '\"device=0\"' image python",
    "docker run -i --mount type=bind,src=/a,dst=/b --security-opt=seccomp=unconfined image python",
    f"docker run -i --read-only image@sha256:{'3f9a' * 16} python",
    "srun -p gpu --gres=gpu:a100:1 -N1 --time=10:00 python",
    "ssh -T me@node17 /opt/tf/bin/python",
    "taskset -c 0-3 numactl --membind=0 python",
    "env -i OMP_NUM_THREADS=1 LD_PRELOAD=/usr/lib/libtcmalloc.so.4 python 2>/dev/null",
    'export PATH="/opt/tf/bin:$PATH" OMP_NUM_THREADS=$(nproc); python',
    "bash -lc 'module load TensorFlow && python \"$@\"' --",
    'wandb login "$WANDB_KEY" && HF_TOKEN=$(cat ~/.token) python',
]
SECRET_COMMANDS = [
    "wandb login {} && python",
    "HF_TOKEN={} python",
    "ANYTHING={} python",
    "export A=1 B='open {}'; python",
    "login --password 'open {}' && python",
    "login --api-key={} && python",
    "mysql -p{} && python",
    "echo {} | docker login --password-stdin && python",
    "docker login -u me -p {} && docker run -i image python",
    'docker run -e "MY_VALUE=open {}" -e "A=1" image python',
    "docker run --env=A={0} --unknown {0} image python",
    "apptainer exec docker://me:{}@registry/image python",
    "apptainer exec docker://{}@registry/image python",
    "apptainer exec https://example.org/{}/image.sif python",
    "uv run --with git+https://{}@example.org/a/b python",
    "uv run --with https://example.org/t/{}/a.whl python",
    "docker run --mount type=volume,password={} image python",
    "conda run -n tf wandb login {} && python",
    "conda config --set token {} && python",
    "srun --export=ALL,A={} python",
    "srun --comment {} python",
    "source login.sh {} && python",
    "$LOGIN {} && python",
    "/opt/bin/login {} && python",
    "ssh far '/opt/bin/login {}' && python",
    'bash -c "/opt/bin/login {}" && python',
    "bash -c 'login {}; python \"$@\"' --",
    "PIP_INDEX_URL=https://me:p@{}@example.org/simple python",
    "fetch 'https://example.org/?a=1&sig={}' && python",
    "fetch -H 'X-Api-Key: {}' && python",
    "curl -s -u me:{} -O example.org/a && python",
    "sshpass -p 'open {}' ssh far python",
    "python -c 'login(\"{}\")'",
    "A=$(echo {}) python",
    'A="$(echo "a; {}; b")" python',
    "A=`echo {}` python",
    "A='${}' python",
    "login <<< {}; python",
    "login <<END\n{}\nEND\npython",
    "login \\\n {} && python",
    "python # {}",
    "(login {}); python",
    "login 'unclosed; {}",
]


def get_stored_form(**parameters):
    return mask_parameters(Params(**parameters).model_dump(include=set(parameters)))


def create_redactor(**environment):
    redactor = Redactor()
    redactor.add_environment(environment)
    return redactor


@pytest.mark.parametrize("command", ORDINARY_COMMANDS)
def test_ordinary_command_is_stored_unmasked(command):
    assert get_stored_form(installs=[command]) == {"installs": {command: command}}


@pytest.mark.parametrize("secret", ["swordfish", "Zx81Qq7fKd"])
@pytest.mark.parametrize("template", SECRET_COMMANDS)
def test_command_secret_is_revealed_only_to_worker(template, secret):
    command = template.format(secret)
    installs = Params(installs=[command]).installs
    assert secret not in str(installs) + str(get_stored_form(installs=[command]))
    assert [reveal_secrets(x) for x in installs.values()] == [command]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(" ".join(ORDINARY_COMMANDS + SECRET_COMMANDS).split(" ")), min_size=1)
)
def test_command_masking_is_reversible_and_idempotent(words):
    command = " ".join(words).strip() or "python"
    installs = Params(installs=[command]).installs
    assert [reveal_secrets(x) for x in installs.values()] == [command]
    assert Params(installs=installs).installs == installs
    stored = mask_parameters({"installs": installs})
    assert mask_parameters(stored) == stored
    assert list(stored["installs"]) == list(installs)


@pytest.mark.parametrize(
    "template", ["ssh {}@host python", "docker run -e {} image python", "module load {}; python"]
)
def test_random_token_is_not_stored_as_name(template):
    token = "3f9a1c0b7d42e8a6b5c4d3e2f1a0b9c8d7e6f5a4"
    assert token not in str(get_stored_form(installs=[template.format(token)]))


def test_issued_token_is_not_stored_as_path():
    path = "/data/hf_Zx81Qq7fKdLm04Tt9sWw"
    stored = get_stored_form(
        installs=[f"{path}/python", f"source {path}; python", f"docker run -v {path}:/a b python"],
        envs={"a": {"DATA_DIR": path, "XLA_FLAGS": f"--xla_dump_to={path}"}},
    )
    assert "Zx81" not in str(stored)


def test_inherited_credential_inside_path_is_masked(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "Zx81Qq7fKd")
    stored = get_stored_form(installs=["/a/Zx81Qq7fKd/python"], envs={"a": {"PATH": "/Zx81Qq7fKd"}})
    assert "Zx81Qq7fKd" not in str(stored) and mask_parameters(stored) == stored


@pytest.mark.parametrize(
    "assignment",
    [
        "OMP_NUM_THREADS=1024",
        "KMP_AFFINITY=granularity=fine,compact,1,0",
        "OMP_PLACES={0:4},{4:4}",
        "MKL_CBWR=AVX2,STRICT",
        "ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16",
        "OPENBLAS_CORETYPE=SkylakeX",
        "CUBLAS_WORKSPACE_CONFIG=:4096:8",
        "XLA_FLAGS=--xla_disable_hlo_passes=fusion --xla_dump_to=/tmp/x9f3k2",
        "TF_XLA_FLAGS=--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
        "TF_GPU_ALLOCATOR=cuda_malloc_async",
        "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
        "MALLOC_MMAP_THRESHOLD_=1073741824",
        "CUDA_VISIBLE_DEVICES=GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
        "LD_PRELOAD=/usr/lib/libtcmalloc.so.4 libm.so.6",
        "PYTHONPATH=/a:/b",
        "MAX_TOKENS=512",
        "KMP_HW_SUBSET=1s,8c@2,1t",
        "KMP_STACKSIZE=16M",
        "OPENBLAS_CORETYPE=Core2",
        "XLA_FLAGS=--xla_gpu_cuda_data_dir=$CONDA_PREFIX",
        "XLA_PYTHON_CLIENT_MEM_FRACTION=.5",
        "TOKENIZERS_PARALLELISM=false",
    ],
)
def test_library_variable_is_stored_unmasked(assignment):
    envs = {"a": dict([assignment.split("=", 1)])}
    assert get_stored_form(envs=envs) == {"envs": envs}


@pytest.mark.parametrize(
    "assignment",
    [
        "ANYTHING=swordfish",
        "CARD=839201",
        "MKL_LICENSE=swordfish",
        "MKL_ANYTHING=hunter2",
        "MKL_ANYTHING=swordfish",
        "NVIDIA_NGC_USER=me:swordfish",
        "CUDA_ANYTHING=ab12-cd34-ef56",
        "TF_VAR_login=swordfish",
        "XLA_FLAGS=--xla_dump_to=gs://me:swordfish@bucket",
        "XLA_FLAGS=--token=swordfish",
        "WEBHOOK_PATH=/services/T000/Zx81Qq7fKd",
        "DATA_DIR=https://example.org/Zx81Qq7fKd",
    ],
)
def test_unlisted_variable_is_masked(assignment):
    name, value = assignment.split("=", 1)
    assert get_stored_form(envs={"a": {name: value}})["envs"] == {"a": {name: "<hidden in env a>"}}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=8))
def test_any_value_is_revealed_unchanged(value):
    hidden = Params(envs={"a": {"API_KEY": value}}).envs["a"]["API_KEY"]
    assert reveal_secrets(hidden) == value != hidden


@pytest.mark.parametrize("encode", [str, repr, json.dumps, lambda x: quote(x, safe="")])
@pytest.mark.parametrize(
    "value",
    [
        "swordfish",
        "it's  a/swordfish+\u00e9",
        "-----BEGIN KEY-----\nMIIswordfish81Qq7fKd\n-----END KEY-----",
        '{"password": "a swordfish"}',
    ],
)
def test_variable_value_is_redacted_in_every_encoding(value, encode):
    message = create_redactor(ANYTHING=value).redact_message(f"failed with {encode(value)} today")
    assert "swordfish" not in message and message.endswith(" today")


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("postgres://me:swordfish@host/db", "swordfish"),
        ("AccountName=me;AccountKey=Zx81Qq7fKd==", "Zx81Qq7fKd"),
        ("https://hooks.example/services/Zx81Qq7fKd", "Zx81Qq7fKd"),
    ],
)
def test_substring_of_value_is_redacted(value, part):
    assert create_redactor(ANYTHING=value).redact_message(f"bad {part}.") == "bad $ANYTHING."


@pytest.mark.parametrize("suffix", ["", "...", ") is invalid"])
def test_truncated_secret_is_redacted(suffix):
    secret = "hf_Zx81Qq7fKdLm04Tt9sWw"
    redactor = create_redactor(HF_TOKEN=secret)
    for length in range(8, len(secret) + 1):
        message = redactor.redact_message(f"with {secret[:length]}{suffix}")
        assert message.startswith(("with $HF_TOKEN", "with <hidden>")) and "Zx81" not in message


@pytest.mark.parametrize(
    "transform",
    [
        str.lower,
        str.upper,
        lambda token: token[3:],
        lambda token: token[-10:],
        lambda token: base64.b64encode(token.encode()).decode(),
    ],
)
def test_transformed_token_is_redacted(transform):
    token = "ab_Zx81Qq7fKdLm04Tt9sWw5"
    message = create_redactor(MY_TOKEN=token).redact_message(f"bad {transform(token)} today")
    assert message == "bad $MY_TOKEN today"


@pytest.mark.parametrize("scheme", ["Basic", "Bearer", "token"])
def test_authorization_header_is_redacted(scheme):
    header = f"Authorization: {scheme}"
    assert Redactor().redact_message(f"{header} Zx81Qq7fKd") == f"{header} <hidden>"


def test_credential_absent_from_environment_is_redacted():
    text = f"ghx_0123456789abcdefghij https://me:pw@example.org?sig=abcd in {sys.prefix}"
    expected = f"<hidden> https://<hidden>@example.org?sig=<hidden> in {sys.prefix}"
    assert Redactor().redact_message(text) == expected


def test_redact_data_removes_only_secrets():
    redactor = create_redactor(A="Zx81Qq7fKd", B="swordfish", C="Haswell", D="AVX512F", E="float32")
    data = {"seconds": [1.5, 2, None, True], "blas": "OpenBLAS Haswell", "isa": ["AVX512F"]}
    assert redactor.redact_data(data) == data
    reply = {"Zx81Qq7fKd/kernel": [{"cause": "OSError: no float32 for swordfish"}]}
    assert redactor.redact_data(reply) == {"$A/kernel": [{"cause": "OSError: no float32 for $B"}]}


@pytest.mark.parametrize(
    ("assignment", "text"),
    [
        ("NVARCH=x86_64", "ImportError: /usr/lib/x86_64-linux-gnu/libstdc++.so.6"),
        ("BUILD=x86_64-conda-linux-gnu", "OSError: no compiler for x86_64"),
        ("GITHUB_JOB=module", "ModuleNotFoundError: No module named 'tensorflow'"),
        ("SLURM_MEM_PER_NODE=262144", "MemoryError: shape [262144,4]"),
        ("NV_LIBCUBLAS_PACKAGE_NAME=libcublas-12-1", "OSError: cannot load libcublas..."),
        ("TARGET=avx512_core_amx", "ValueError: avx512_core_amx is unavailable"),
        ("SHAPE=512x512@512x64", "512x512@512x64"),
        ("REVISION=v2.16.1-0-g5bc9d26649c", "v2.16.1-0-g5bc9d26649c"),
        ("KERNEL=ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
        ("MODEL=resnet50v2", "resnet50v2/conv1/MatMul"),
    ],
)
def test_ordinary_variable_does_not_corrupt_reply(assignment, text):
    assert create_redactor(**dict([assignment.split("=", 1)])).redact_data(text) == text


def test_names_paths_and_sizes_are_not_mistaken_for_secrets():
    redactor = create_redactor(MODEL="resnet50", TOOLS="/opt/x9f3k2/bin", CARD="483920")
    data = ["resnet50/conv1", "/opt/x9f3k2/bin/python", "483920"]
    assert redactor.redact_data(data) == data
    message = "ValueError: token_ids=8x128, key_dim=4096, 'attention_key': missing"
    assert redactor.redact_message(f"{message} 483920") == f"{message} $CARD"
