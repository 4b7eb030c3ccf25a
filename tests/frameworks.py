"""Fetches ms-swift and verl, which are no dependencies of ours, and fine-tunes with each."""

import json
import re
import sys
import zlib
from pathlib import Path

from tests import jobs, simgpu, venvs
from tests.gpu_tests import gpu

STEPS, SAVE_EVERY = 10, 5
# What the two import to fine-tune, besides what we have. Their own lists are far longer.
_BOTH_NEED = """
    accelerate==1.16.0 aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 attrs==26.1.0
    certifi==2026.10.19.post1 charset-normalizer==3.5.3 datasets==4.8.4 dill==0.4.1 einops==0.8.2
    fastapi==0.170.9 frozenlist==1.8.0 fsspec==2026.2.0 httpcore==1.0.9 httpx==0.29.0
    huggingface-hub==1.33.0 kernels==0.12.3 multidict==7.3.0 multiprocess==0.70.19
    opentelemetry-api==1.46.2 pandas==3.1.2 peft==0.20.0 propcache==0.5.4 pyarrow==27.0.0
    python-dateutil==4.0.0 requests==2.34.2 starlette==1.11.2 tokenizers==0.22.2
    transformers==5.10.4 urllib3==2.8.1 uvicorn==0.58.0 xxhash==4.1.0 yarl==1.25.1
"""
_SWIFT = """
    ms-swift==4.6.0 mcore-bridge==1.6.5
    cffi==2.1.1 cryptography==51.0.1 cycler==0.12.1 fonttools==4.69.1 json-repair==0.64.11
    kiwisolver==1.5.1 matplotlib==3.11.2 modelscope==1.40.2 modelscope-hub==0.5.1
    pyparsing==3.3.4 trl==0.29.1
"""
_VERL = """
    verl==0.9.1 megatron-bridge==0.5.1
    antlr4-python3-runtime==4.9.3 cloudpickle==3.1.3 codetiming==1.4.0 diffusers==0.43.0
    hydra-core==1.3.8 msgpack==1.2.4 nvidia-ml-py==13.620.70 nvidia-modelopt==0.44.0
    omegaconf==2.3.1 orjson==3.13.0 pulp==3.3.2 pyvers==0.1.0 pyzmq==27.3.0 ray==2.61.0
    scipy==1.18.1 tensordict==0.10.0 torchdata==0.11.0
"""
_OFFLINE = {"HF_HUB_OFFLINE": 1, "USE_HF": 1, "HF_HUB_DISABLE_TELEMETRY": 1}


def _fetched(name, pins):
    """The folder's name follows the pins, so that a change to them is fetched."""
    mark = zlib.crc32(pins.encode())
    return jobs.fetched(f"frameworks/{name}-{mark:08x}", "--no-deps", *pins.split())


def make_model_and_data(folder):
    script = Path(__file__).with_name("compatibility_tests") / "on_gpu" / "tiny_model.py"
    env = jobs.environment(first=[_fetched("needs", _BOTH_NEED)])
    venvs.run(sys.executable, script, folder, env=env)
    return folder


def _run(folder, script, flags, site, core, env):
    path = simgpu.in_front("PYTHONPATH", site, _fetched("needs", _BOTH_NEED), jobs.core(core))
    caches = {"HF_HOME": folder / "hf", "MODELSCOPE_CACHE": folder / "modelscope"}
    env = _OFFLINE | caches | {"PYTHONPATH": path} | env
    # Not forked, since both need another version of transformers than the fork server has.
    return gpu.run(folder, *flags, script=script, layers="engine", env=env, forked=False)


def swift(folder, tiny, *more, **env):
    """Run `megatron sft`, which starts torchrun. `job.metrics` has each step's loss and norm."""
    site = _fetched("swift", _SWIFT)
    # `--check_model` would ask the model hub. The flags that follow it turn off what needs Apex.
    flags = f"""
        --model {tiny}/model --model_type qwen3 --template qwen3 --dataset {tiny}/chats.parquet
        --tuner_type full --finetune true --micro_batch_size 2 --global_batch_size 4 --lr 1e-3
        --train_iters {STEPS} --save_steps {SAVE_EVERY} --logging_steps 1 --max_length 64
        --dataloader_num_workers 1 --dataset_num_proc 1 --output_dir out --add_version false
        --no_save_optim true --no_save_rng true
        --check_model false
        --gradient_accumulation_fusion false --masked_softmax_fusion false
        --cross_entropy_loss_fusion false
    """.split()
    env = {"NPROC_PER_NODE": 1} | env
    job = _run(folder, [site / "bin" / "megatron", "sft"], [*flags, *more], site, "0.19.2", env)
    rows = map(json.loads, (folder / "out" / "logging.jsonl").read_text().splitlines())
    job.metrics = [(row["loss"], row["grad_norm"]) for row in rows if "loss" in row]
    return job


def verl(folder, tiny, **env):
    """Run verl's SFT trainer with offloading. `job.metrics` has each step's loss and norm."""
    # The default logger would call W&B.
    flags = f"""
        engine=megatron optim=megatron engine.param_offload=True engine.optimizer_offload=True
        model.path={tiny}/model data.train_files={tiny}/chats.parquet data.num_workers=0
        data.train_batch_size=4 data.micro_batch_size_per_gpu=2 data.use_dynamic_bsz=False
        data.ignore_input_ids_mismatch=True optim.lr=1e-3
        +engine.override_transformer_config.gradient_accumulation_fusion=False
        +engine.override_transformer_config.masked_softmax_fusion=False
        trainer.total_training_steps={STEPS} trainer.save_freq={SAVE_EVERY}
        trainer.logger=[console] trainer.resume_mode=disable checkpoint.save_contents=[model]
        trainer.default_local_dir=out hydra.run.dir=out
    """.split()
    script = ["-m", "verl.trainer.sft_trainer"]
    job = _run(folder, script, flags, _fetched("verl", _VERL), "0.18.2", env)
    rows = re.findall(r"train/loss:(\S+) - train/grad_norm:(\S+)", job.output)
    job.metrics = [(float(loss), float(norm)) for loss, norm in rows]
    return job
