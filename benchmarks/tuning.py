"""Find each engine's fastest settings for each task."""

import json
import statistics
import sys

from benchmarks.gguf_files import gguf_file
from benchmarks.workers import Worker


class Contestant:
    """One engine on one format, with a worker for each of the settings in use."""

    def __init__(self, engine, choices, folder, cache, tasks, module="benchmarks.workers"):
        self.engine, self.choices, self.tasks, self.module = engine, choices, tasks, module
        self.folder, self.cache, self.workers = folder, cache, {}
        self.settings = {task: {name: values[0] for name, values in self.choices.items()} for task in tasks}

    def speed(self, task, settings=None):
        settings = dict(settings or self.settings[task])
        if (key := json.dumps(settings)) not in self.workers:
            weights = settings.pop("weights")
            path = self.folder if weights == "hf" else gguf_file(self.folder, weights, self.cache)
            self.workers[key] = Worker(self.module, self.engine, path, self.tasks, settings)
        return self.workers[key].speed(task)

    def tune(self, again):
        """The winners are remembered beside the weights."""
        path = self.cache / "settings.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        for task in self.tasks:
            key = json.dumps([self.engine, self.choices, task])
            if again or key not in known:
                known[key] = self._search(task)
                path.write_text(json.dumps(known, indent=1))
            self.settings[task] = known[key]

    def get_ready(self, tune):
        """Settles on settings, where `tune` is "once", "again" or "never", and runs every task until it is warm."""
        if tune != "never":
            self.tune(again=tune == "again")
        for task in self.tasks:
            self.speed(task)

    def _search(self, task):
        """Change one setting at a time, and keep the change if it wins an interleaved race."""
        best = self.settings[task]
        for name, values in self.choices.items():
            for value in values[1:]:
                print(f"{self.engine}, {task.name}: trying {name}={value}", file=sys.stderr)
                challenger = best | {name: value}
                best = challenger if self._wins(task, challenger, best) else best
                self.close(keep=best)
        self.close()  # Peak memory is taken from fresh workers.
        return best

    def _wins(self, task, challenger, best):
        """The median of three races decides, unless the first is far from close."""
        ratios = [self.speed(task, challenger) / self.speed(task, best)]
        if 0.7 < ratios[0] < 1 / 0.7:
            ratios += [self.speed(task, challenger) / self.speed(task, best) for _ in range(2)]
        return statistics.median(ratios) > 1

    @property
    def peak_bytes(self):
        return min(worker.peak_bytes for worker in self.workers.values())

    def close(self, keep=None):
        for key in self.workers.keys() - {json.dumps(keep)}:
            self.workers.pop(key).close()


def run_round(contestants, tasks, number, speeds):
    """Adds one speed to each `speeds[task][engine]`. The engines' order is reversed in every other round."""
    for task in tasks:
        for engine in list(contestants)[:: -1 if number % 2 else 1]:
            speeds[task][engine].append(contestants[engine].speed(task))
