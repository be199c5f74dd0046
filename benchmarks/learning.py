"""What default settings make of real agents. Every run is a `rftkit train` command.

    .venv/bin/python benchmarks/learning.py grpo --keep runs/learning [--rates 1e-4 3e-4 1e-3]
    .venv/bin/python benchmarks/learning.py teacher --keep runs/learning
    .venv/bin/python benchmarks/learning.py geoquery FOLDER --keep runs/learning
    .venv/bin/python benchmarks/learning.py games --keep runs/learning
    .venv/bin/python benchmarks/learning.py demo --keep runs/learning --seeds 4177
    .venv/bin/python benchmarks/learning.py trl --keep runs/learning --threads 1

It takes hours on a CPU. Results stay in the --keep folder, so a command can be stopped and run
again, and several can share the folder if each has other --tasks or --seeds. The games need Java.
"""

import argparse
from pathlib import Path

import learning_projects as projects
import tomllib
from learning_runs import Runs

STEPS = 20
"""Fewer than the default, so that no run has more than 1,000 rollouts."""
PLAIN = {"train.steps": 15, "eval.every": 5}
"""With a rate, this is GRPO as it usually is: whole groups, and one step for each batch."""
TEACHER = {"warm_start.model": "production"}
DEMO_LEVEL = 0.85
GAMES = ("arithmetic", "sorting", "twc", "mapreader")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def grpo(options, runs):
    """GRPO with no teacher from a short warm start, beside plain GRPO at fixed rates."""
    row("Task", "Rule", "Seed", "Start", "Best", "Errors removed", "Rollouts", "Validations")
    for name in options.tasks:
        project = projects.TUNING[name](runs.folder)
        if options.near_perfect:
            project = project._replace(name=f"{name}-near-perfect")
            warm = {"warm_start.max_tasks": 4 * project.short_start}
        else:
            warm = {"warm_start.max_tasks": project.short_start, "warm_start.epochs": 2}
        start = runs.train(project, "start", TEACHER | warm | {"train.steps": 0})
        before = runs.test(project, start, "latest").success
        rules = {"default": {"train.steps": STEPS}}
        rules |= {f"{rate:g}": PLAIN | {"train.learning_rate": rate} for rate in options.rates}
        for rule, settings in rules.items():
            for seed in options.seeds:
                origin = {"train.init_adapter": start.folder / "latest", "train.seed": seed}
                run = runs.train(project, f"{rule}-{seed}", settings | origin)
                after = runs.test(project, run).success
                removed = (after - before) / (1 - before) if before < 1 else 0
                shares = (f"{each:.1%}" for each in (before, after, removed))
                row(name, rule, seed, *shares, run.rollouts, curve(run))


def teacher(options, runs):
    """A teacher's budget spent as by default, beside larger ones spent on a warm start alone."""
    row("Task", "Seed", "Training", "Teacher's tasks", "Test success", "Rollouts", "Validations")
    for name in options.tasks:
        project = projects.TUNING[name](runs.folder)
        arms = [(1, STEPS), *((times, 0) for times in options.times)]
        for seed in options.seeds:
            for times, steps in arms:
                budget = times * project.short_start
                settings = {"warm_start.max_tasks": budget, "train.steps": steps}
                label = f"teacher-{budget}-{steps}-{seed}"
                run = runs.train(project, label, TEACHER | settings | {"train.seed": seed})
                success = f"{runs.test(project, run).success:.1%}"
                training = "default" if steps else "warm start alone"
                row(name, seed, training, run.teacher_tasks, success, run.rollouts, curve(run))


def geoquery(options, runs):
    """A teacher, a warm start and GRPO on real questions, and then the gate of a cascade."""
    project = projects.geoquery(options.data.resolve())
    run = runs.train(project, "default", TEACHER)
    row("Teacher's tasks", "Test success", "Rollouts", "Validations", "Minutes")
    success = f"{runs.test(project, run).success:.1%}"
    row(run.teacher_tasks, success, run.rollouts, curve(run), f"{run.seconds / 60:.0f}")
    runs.gate(project, run, "--gate", "0.05", "--cascade", "--price", "2,8")


def games(options, runs):
    """TextWorldExpress's published games, with no calculator and 100 games of the teacher's."""
    row("Game", "Teacher's tasks", "Test score", "Test success", "Rollouts", "Validations")
    for name in options.games:
        project = projects.game(runs.folder, name, name)
        run = runs.train(project, "default", TEACHER | {"warm_start.max_tasks": 100})
        test = runs.test(project, run)
        scores = f"{test.score:.2f}", f"{test.success:.0%}"
        row(name, run.teacher_tasks, *scores, run.rollouts, curve(run))


def demo(options, runs):
    """The whole command of `make demo`, with the model already downloaded."""
    row("Seed", "Validations", "Rollouts", "Seconds")
    for seed in options.seeds:
        run = demo_run(runs, seed)
        row(seed, curve(run), run.rollouts, f"{run.seconds:.0f}")


def trl(options, runs):
    """The demo beside TRL's GRPOTrainer. A rate is given up once it is slower than the best."""
    from learning_peer import trl_curve  # it loads transformers

    ours = demo_run(runs, options.seed)
    limit = options.give_up * ours.seconds
    row("Trainer", "Rate", "Step", "Success", "Seconds", "Times ours")
    row("rftkit", "", "", f"{ours.validations[-1].success:.0%}", f"{ours.seconds:.0f}", 1)
    for rate in options.rates:
        for step, seconds, success in trl_curve(runs, projects.demo(), ours, rate, options.seed):
            times = f"{seconds / ours.seconds:.1f}"
            row("TRL", f"{rate:g}", step, f"{success:.0%}", f"{seconds:.0f}", times)
            if success >= DEMO_LEVEL or seconds >= limit:
                limit = min(limit, seconds)
                break


def demo_run(runs, seed):
    tables = tomllib.loads((projects.EXAMPLES / "calculator" / "rft.toml").read_text())
    own = {
        f"{table}.{key}": value
        for table in ("train", "eval", "sampling")
        for key, value in tables.get(table, {}).items()
    }
    return runs.train(projects.demo(), f"seed-{seed}", own | {"train.seed": seed})


def curve(run):
    return ", ".join(f"{each.success:.0%} at {each.rollouts}" for each in run.validations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {
        each: commands.add_parser(each.__name__, help=each.__doc__)
        for each in (grpo, teacher, geoquery, games, demo, trl)
    }
    for command, own in parsers.items():
        own.set_defaults(command=command)
        own.add_argument("--keep", type=Path, required=True, help="a folder for the runs")
        own.add_argument("--threads", type=int, help="for each run, if several share the machine")
    for command in (grpo, teacher, demo):
        parsers[command].add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    for command in (grpo, teacher):
        names = list(projects.TUNING)
        parsers[command].add_argument("--tasks", nargs="+", choices=names, default=names)
    parsers[grpo].add_argument("--rates", type=float, nargs="*", default=[])
    parsers[grpo].add_argument(
        "--near-perfect", action="store_true", help="start from a long warm start instead"
    )
    parsers[teacher].add_argument(
        "--times", type=int, nargs="*", default=[2, 4], help="the larger budgets, as multiples"
    )
    parsers[geoquery].add_argument("data", type=Path, help="geo.sqlite and the three splits")
    parsers[games].add_argument("--games", nargs="+", choices=GAMES, default=GAMES)
    parsers[trl].add_argument("--seed", type=int, default=4177)
    parsers[trl].add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 1e-4])
    parsers[trl].add_argument("--give-up", type=float, default=20, help="at so many times ours")
    arguments = parser.parse_args()
    arguments.command(arguments, Runs(arguments.keep.resolve(), arguments.threads))
