"""What a user waits for at the command line. Each command is timed as a whole process."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from etils import epath

from benchmarks.timing import print_table, take_turns, timed
from medseg_jax.data.phantoms import write_phantoms

MEDSEG = ["-m", "medseg_jax"]
_LOAD_AND_SAVE = (
    "import sys, transformers as t; t.AutoModel.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)
_TRAIN = "import sys, medseg_jax; medseg_jax.train('l3seg-tiny', *sys.argv[1:], {settings})"
_PREDICT = "import sys, medseg_jax; list(medseg_jax.load(sys.argv[1]).predict_each(*sys.argv[2:]))"


def run(*arguments):
    """Runs Python, and returns its peak resident size in bytes."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        # `data check` ends with 1 after its report if two of the drawn scans happen to look alike.
        if status and '"duplicates_sheet"' not in (output := log.read()):
            sys.exit(f"{arguments} failed:\n{output}")
    return usage.ru_maxrss * 1024


def measure(commands, rounds):
    peaks = {}

    def note(name):
        return lambda: peaks.update({name: f"peak {commands[name]() / 1e9:.2f} GB"})

    print_table(take_turns({name: note(name) for name in commands}, rounds), peaks)


@contextlib.contextmanager
def scratch():
    """A folder, with an empty cache inside it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ["MEDSEG_CACHE"] = os.path.join(folder, "cache")
        yield Path(folder)


def write_random_model(folder, name):
    """A full-size model in the hub's layout. Another process writes it, so this one stays small."""
    run("-m", "benchmarks.random_repository", name, folder / name)
    return folder / name


def write_random_encoders(folder):
    """L³Seg's settings for them."""
    return {f"model.{key}": str(write_random_model(folder, key)) for key in ("vision", "text")}


def show_help(options):
    measure({"medseg --help": lambda: run(*MEDSEG, "--help")}, options.rounds)


def data(options, images=2000):
    from medseg_jax.config.settings import DataSettings, Folder
    from medseg_jax.data.layouts import read_cases
    from medseg_jax.data.preprocessing import Stretch
    from medseg_jax.data.store import prepare

    def rate(title, count, work):
        seconds, result = timed(work)
        print(f"{title:<44}{count / seconds:8.0f} images/s", flush=True)
        return result

    with scratch() as folder:
        write_phantoms(epath.Path(folder / "scans"), {"train": images * 4 // 5, "test": images // 5})
        for command in (["check", "--json"], ["prepare", "--out", folder / "prepared"]):
            rate(
                f"medseg data {command[0]}, {images} scans",
                images,
                lambda c=command: run(*MEDSEG, "data", *c, folder / "scans"),
            )
        cases = read_cases(Folder(path=str(folder / "scans")), DataSettings())
        rate("Preparing them for training at 224 pixels", images, lambda: prepare(cases, Stretch(224)))
        rate("Finding them prepared", images, lambda: prepare(cases, Stretch(224)))


def _training(folder, settings):
    """The command for L³Seg with the paper's encoders at batch 8, from `scans` to `run` in the folder."""
    settings = write_random_encoders(folder) | {"train.batch_size": 8} | settings
    places = ["--data", folder / "scans", "--out", folder / "run"]
    return [*MEDSEG, "train", "l3seg", *places, *(f"--set={key}={value}" for key, value in settings.items())]


def whole_run(options):
    with scratch() as folder:
        write_phantoms(epath.Path(folder / "scans"), {"train": 80, "val": 24, "test": 24})
        train = _training(folder, {"train.epochs": 4})
        measure({"train, 4 epochs of 10 steps, cold": lambda: run(*train)}, rounds=1)


def train_and_predict(options, test_images=64):
    """L³Seg with the paper's encoders."""
    with scratch() as folder:
        scans, model = folder / "scans", folder / "run"
        write_phantoms(epath.Path(scans), {"train": 8, "test": test_images})
        train = _training(folder, {"train.epochs": 1, "data.validation_fraction": 0})
        measure({"train, one step, cold": lambda: run(*train)}, rounds=1)

        predict = [*MEDSEG, "predict", model, "--out", folder / "masks", "--text=the dark lesion"]
        images = sorted(scans.glob("images/test_*"))
        for title, command in (
            ("predict, one image", [*predict, images[0]]),
            (f"predict, {test_images} images", [*predict, *images]),
            (f"eval, {test_images} images", [*MEDSEG, "eval", model, "--data", scans]),
        ):
            shutil.rmtree(folder / "cache")
            measure({f"{title}, cold": lambda c=command: run(*c)}, rounds=1)
            measure({f"{title}, warm": lambda c=command: run(*c)}, options.rounds)


def _against_the_command(commands, out, rounds):
    """Each starts without `out`, and with the caches that an untimed turn has filled."""

    def afresh(command):
        shutil.rmtree(out, ignore_errors=True)
        return run(*command)

    for command in commands.values():
        afresh(command)
    measure({name: lambda c=command: afresh(c) for name, command in commands.items()}, rounds)


def train_from_python(options, epochs=4):
    """The tiny model, whose steps hide the least of any overhead. The target is within 3% of the command."""
    with scratch() as folder:
        scans, out, settings = (
            folder / "scans",
            folder / "run",
            {"train.epochs": epochs, "train.batch_size": 8},
        )
        write_phantoms(epath.Path(scans), {"train": 160, "val": 24})
        flags = ["--data", scans, "--out", out, *(f"--set={key}={value}" for key, value in settings.items())]
        commands = {
            f"medseg train, {epochs} epochs of 20 steps": [*MEDSEG, "train", "l3seg-tiny", *flags],
            "medseg_jax.train": ["-c", _TRAIN.format(settings=settings), scans, out],
        }
        _against_the_command(commands, out, options.rounds)


def predict_from_python(options, images=512):
    """The tiny model again. The command also writes the masks and their overlays."""
    with scratch() as folder:
        scans, model, out, text = folder / "scans", folder / "run", folder / "masks", "the dark lesion"
        write_phantoms(epath.Path(scans), {"train": 8, "test": images - 8})
        run("-c", _TRAIN.format(settings={"train.epochs": 1, "train.batch_size": 8}), scans, model)
        inputs = model, scans / "images"
        commands = {
            f"medseg predict, {images} images": [*MEDSEG, "predict", *inputs, "--out", out, "--text", text],
            "segmenter.predict_each": ["-c", _PREDICT, *inputs, text],
        }
        _against_the_command(commands, out, options.rounds)


def convert(options):
    with scratch() as folder:
        if options.source:
            from conversion.sources import fetch

            source = fetch(options.source).folder
        else:
            source = write_random_model(folder, "sam")

        def into_new_folder(*command):
            shutil.rmtree(folder / "out", ignore_errors=True)
            return run(*command, folder / "out")

        commands = {"medseg convert": lambda: into_new_folder(*MEDSEG, "convert", source, "--out")}
        if not options.alone:
            commands["transformers, loading and saving"] = lambda: into_new_folder(
                "-c", _LOAD_AND_SAVE, source
            )
        measure(commands, options.rounds)
