"""Compares flashgen with eager attention on a tiny model of every type that transformers has.

    PYTHONPATH=python python tests/python/transformers_survey.py --jobs 12 --out survey.jsonl

Each case is checked twice. In fp32, with plain PyTorch standing in for the kernels, it must equal
eager up to rounding, which shows any wrong mask. In bf16 on the kernels, it must be at most twice
as far from fp32 eager as bf16 eager is. --no-kernels leaves the second out. The status is 1 if a
model neither matches nor is refused by name.
"""

import argparse
import collections
import contextlib
import copy
import itertools
import json
import multiprocessing.connection
import os
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch their backbone's
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before a fork

import torch
import transformers
import transformers_configs as configs
import transformers_models as models
import transformers_scenarios as scenarios
import unfused

import flashgen
from flashgen import _transformers_attention as adapter

ROUNDING = 2e-4  # relative, in fp32
DRAWS = 3  # rounding to bf16 can flip a choice of experts or of boxes
MOST_PARAMETERS = 100e6
FIXED = ("attention_mask", "past_observed_mask", "flattened_patches")  # not drawn again
FAULTS = ("differs", "fails")
VERDICTS = (*FAULTS, "refused", "matches")  # a model's is the first that any of its cases has


# ---- Plain PyTorch for the kernels ----


def _plain_dense(q, k, v, causal, scale, features, deterministic, heads_first, return_lse=False):
    features = {name: x for name, x in features.items() if x is not None}
    if features.pop("variant", None):
        document = features.pop("inputs")["document"][:, None]
        same = document[:, :, -q.shape[2] :, None] == document[:, :, None]
        features["mask"] = same & features.get("mask", True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    o, lse = unfused.attention(q, k, v, causal=causal, scale=scale, return_lse=True, **features)
    return (o.transpose(1, 2), lse) if return_lse else o.transpose(1, 2)


def _plain_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, deterministic, **features):
    features = {name: x for name, x in features.items() if x is not None}
    offsets = (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)
    parts = (x[None].split(o.diff().tolist(), 1) for x, o in zip((q, k, v), offsets, strict=True))
    return torch.cat([unfused.attention(*x, **features)[0] for x in zip(*parts, strict=True)])


@contextlib.contextmanager
def plain_kernels(calls):
    """Adds an item to `calls` for each call."""

    def noting(function):
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    with (
        mock.patch.object(adapter._shims, "attend", noting(_plain_dense)),
        mock.patch.object(adapter, "attention", noting(_plain_packed)),
    ):
        yield


# ---- One model ----


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def blame(error):
    named = isinstance(error, ValueError) and str(error).startswith("flashgen cannot serve")
    return "refused" if named else "fails", describe(error)


def distance(outputs, exact):
    """The mean relative error of the outputs. Models fill some with huge values for "none"."""
    errors = []
    for x, y in zip(outputs, exact, strict=True):
        usual = y.abs() < 1e4
        errors.append((x - y)[usual].norm() / y[usual].norm().clamp(min=1e-20))
    return float(torch.stack(errors).mean())


def first_that_runs(eager, case, guesses):
    """Its inputs and outputs. Raises the first guess's error if none does."""
    torch.manual_seed(0)
    errors = []
    for inputs in guesses:
        try:
            exact = scenarios.run(eager, case, inputs)
            if not exact or exact[0].isnan().any():
                raise ArithmeticError("eager gives no numbers")
            return inputs, exact
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors[0] if errors else NotImplementedError("no known input suits its forward")


def find_cases(eager, guesses, skipped):
    """Notes in `skipped` why eager does not run the others."""
    found = {}
    for case in guesses:
        try:
            found[case] = first_that_runs(eager, case, guesses[case])
        except NotImplementedError:
            pass
        except Exception as error:
            skipped[case] = describe(error)
    return found


def redraw(inputs, seed):
    """Other words and other noise."""
    torch.manual_seed(seed)
    inputs = dict(inputs)
    for name, x in inputs.items():
        if name.endswith("input_ids"):
            inputs[name] = torch.where((x >= 10) & (x < 60), torch.randint_like(x, 10, 60), x)
        elif isinstance(x, torch.Tensor) and x.is_floating_point() and name not in FIXED:
            inputs[name] = torch.randn_like(x) * x.any()
    return inputs


def check_kernels(trio, case, inputs):
    for draw in range(DRAWS):
        try:
            exact, rough = (scenarios.run(model, case, inputs) for model in trio[:2])
        except Exception as error:
            return "matches", f"in fp32 only; bf16 eager gives {describe(error)}"
        allowed = distance(rough, exact)
        if allowed != allowed:
            return "matches", "in fp32 only; bf16 eager gives NaN"
        error = distance(scenarios.run(trio[2], case, inputs), exact)
        if error <= 2 * allowed:
            return "matches", ""
        inputs = redraw(inputs, draw + 1)
    return "differs", f"error {error:.3g} on the kernels, {allowed:.3g} on bf16 eager"


def check_cases(eager, config, cases, device, calls):
    """The verdict and a remark for each."""
    try:
        ours = models.build_flashgen(eager, config)
    except Exception as error:
        return dict.fromkeys(cases, blame(error))
    trio, verdicts = None, {}
    for case, (inputs, exact) in cases.items():
        try:
            with plain_kernels(calls):
                error = distance(scenarios.run(ours, case, inputs), exact)
            if not error <= ROUNDING:
                verdicts[case] = "differs", f"error {error:.3g} in fp32"
            elif device and calls:
                kinds = (eager, torch.float32), (eager, torch.bfloat16), (ours, torch.bfloat16)
                trio = trio or [copy.deepcopy(model).to(device, dtype) for model, dtype in kinds]
                verdicts[case] = check_kernels(trio, case, inputs)
            else:
                verdicts[case] = "matches", ""
        except Exception as error:
            verdicts[case] = blame(error)
    return verdicts


def examine(name, device):
    """The verdict on a model type, at the smallest size that runs. No device means no kernels."""
    flashgen.register_transformers()
    verdict, errors = "does not build", []
    for head_dim in configs.HEAD_DIMS:
        try:
            bare, generator = models.model_classes(name)
            config = configs.tiny_config(name, head_dim)
            size = models.outline(bare, config, "eager").num_parameters()
            if early := judge_outline(bare, config):
                return {"type": name, "verdict": early[0], "reason": early[1]}
            if size > MOST_PARAMETERS:
                raise MemoryError(f"{size / 1e6:.0f} million parameters are left")
            eager = models.build_eager(bare, config)
            verdict = "does not run on eager"
            plain = first_that_runs(eager, "plain", scenarios.plain_case(eager))
        except Exception as error:
            errors.append(describe(error))
        else:
            return {"type": name} | judge(eager, generator, config, plain, device)
    return {"type": name, "verdict": verdict, "reason": " | ".join(dict.fromkeys(errors))}


def judge_outline(model_class, config):
    """The verdict and its reason, if they need no run."""
    try:
        model = models.outline(model_class, config, "flashgen")
    except Exception as error:
        return blame(error)
    return None if models.heeds_implementation(model) else ("never calls flashgen", "")


def judge(eager, generator, config, plain, device):
    calls, skipped = [], {}
    cases = {"plain": plain} | find_cases(eager, scenarios.forward_cases(eager, plain[0]), skipped)
    verdicts = check_cases(eager, config, cases, device, calls)
    if generator and verdicts["plain"][0] != "refused":
        if getattr(config, "is_decoder", None) is False and not config.is_encoder_decoder:
            config.is_decoder = True
        found = {case: inputs for case, (inputs, _) in cases.items()}
        try:
            eager = models.build_eager(generator, config)
        except Exception as error:
            skipped["generating"] = describe(error)
        else:
            cases = find_cases(eager, scenarios.generation_cases(eager, found), skipped)
            verdicts |= check_cases(eager, config, cases, device, calls)

    case = min(verdicts, key=lambda case: VERDICTS.index(verdicts[case][0]))
    verdict, reason = verdicts[case]
    if verdict == "matches" and not calls:
        verdict = "never calls flashgen"
    reason = reason and f"{case}: {reason}"
    if config.model_type in models.NO_EAGER:
        reason = f"{reason} (compared with sdpa: {models.NO_EAGER[config.model_type]})".strip()
    return {
        "verdict": verdict,
        "reason": reason,
        "cases": verdicts,
        "skipped": skipped,
    }


# ---- All models ----


def serve(connection, kernels):
    torch.set_num_threads(1)
    device = kernels and unfused.DEVICE
    if device == "cpu":
        from conftest import _start_emulator

        _start_emulator()
    while True:
        connection.send(examine(connection.recv(), device))
        if device == "cuda":
            torch.cuda.synchronize()


class Worker:
    """A process that examines one model at a time, and is replaced if that goes badly."""

    def __init__(self, kernels):
        self.connection, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(theirs, kernels), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, name):
        self.name, self.began = name, time.monotonic()
        self.connection.send(name)

    def gibibytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE") / 2**30

    def poll(self, options):
        """The result, or None while it is at work."""
        seconds = time.monotonic() - self.began
        try:
            if self.connection.poll():
                result = self.connection.recv() | {"seconds": round(seconds, 1)}
                if "CUDA error" in str(result):
                    self.stop()
                return result
            if seconds < options.seconds and self.gibibytes() < options.memory:
                return None
            reason = f"stopped after {seconds:.0f} s, with {self.gibibytes():.1f} GiB"
        except (EOFError, OSError):
            reason = "its process died"
        self.stop()
        return {"type": self.name, "verdict": "fails", "reason": reason}

    def stop(self):
        self.process.kill()
        self.process.join()


def survey(names, options):
    """Yields each result as it comes."""
    waiting, busy, idle = collections.deque(names), [], []
    while waiting or busy:
        while waiting and len(busy) < options.jobs:
            busy.append(idle.pop() if idle else Worker(options.kernels))
            busy[-1].begin(waiting.popleft())
        multiprocessing.connection.wait([worker.connection for worker in busy], 0.2)
        for worker in list(busy):
            if result := worker.poll(options):
                busy.remove(worker)
                idle += [worker] * worker.process.is_alive()
                yield result


def summarise(results):
    results = sorted(results, key=lambda result: (result["verdict"], result["type"]))
    for result in results:
        if result["reason"]:
            print(f"{result['verdict']}: {result['type']}: {result['reason']}")
    print(f"\n{len(results)} model types of transformers {transformers.__version__}")
    for verdict, group in itertools.groupby(results, lambda result: result["verdict"]):
        print(f"{len(list(group)):5} {verdict}")
    print("\nOf those that call flashgen or are refused, by scenario")
    for scenario in scenarios.SCENARIOS:
        counts = collections.Counter()
        for result in results:
            cases = result.get("cases", {}) if result["verdict"] in VERDICTS else {}
            if own := [cases[case][0] for case in cases if case.startswith(scenario)]:
                counts[min(own, key=VERDICTS.index)] += 1
        print(f"{scenario:>12}:", ", ".join(f"{counts[x]} {x}" for x in reversed(VERDICTS)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", default=models.TYPES, help="all by default")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-kernels", dest="kernels", action="store_false")
    parser.add_argument("--out", default=os.devnull, help="gets a JSON line for each type")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for one type")
    parser.add_argument("--memory", type=float, default=8, help="the limit for one job, in GiB")
    options = parser.parse_args()
    if unknown := set(options.types) - set(models.TYPES):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    flashgen.register_transformers()
    results = []
    with open(options.out, "w") as out:
        for result in survey(options.types, options):
            results.append(result)
            print(json.dumps(result), file=out, flush=True)
    summarise(results)
    return any(result["verdict"] in FAULTS for result in results)


if __name__ == "__main__":
    sys.exit(main())
