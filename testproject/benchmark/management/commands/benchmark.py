from importlib.util import find_spec

from django.core.management import BaseCommand, CommandError

from ... import report
from ...catalog import GROUPS, WORKLOADS
from ...systems import BEFORE, SYSTEMS

OTHERS = [name for name, system in SYSTEMS.items() if system.app != "django_cachecontract"]
PROFILED = [name for name, workload in WORKLOADS.items() if workload.in_worker]


class Command(BaseCommand):
    help = "Time this package against the plain ORM and other caches, on servers of its own."
    requires_system_checks = []

    def add_arguments(self, parser):
        names = [*GROUPS, *WORKLOADS]
        what = parser.add_mutually_exclusive_group()
        what.add_argument(
            "--only",
            nargs="+",
            choices=names,
            default=["main"],
            metavar="NAME",
            help=f"Workloads or groups to run, main by default: {', '.join(names)}.",
        )
        what.add_argument(
            "--profile",
            choices=PROFILED,
            metavar="NAME",
            help="Print a profile of this package on one workload, in place of the table.",
        )
        parser.add_argument(
            "--against",
            nargs="*",
            choices=OTHERS,
            default=OTHERS,
            metavar="SYSTEM",
            help=f"Systems to compare with, all by default: {', '.join(OTHERS)}.",
        )
        parser.add_argument(
            "--delay",
            type=float,
            default=0,
            metavar="MS",
            help="Add this much to each round trip to both servers.",
        )
        parser.add_argument(
            "--beside",
            metavar="COMMIT",
            help="Let the package as it was at this commit take turns too.",
        )
        parser.add_argument(
            "--quick",
            action="store_true",
            help="One short round on small inputs. It checks the answers; its figures mean little.",
        )

    def handle(self, *, only, profile, against, delay, beside, quick, **options):
        try:
            from pytest import skip

            from ... import runner
        except ModuleNotFoundError as error:
            raise CommandError(f'{error}. Run: pip install -e ".[test]"') from error
        try:
            if profile:
                self.profile(runner, WORKLOADS[profile], quick)
            else:
                self.compare(runner, self.workloads(only), against, delay, beside, quick)
        except skip.Exception as error:  # How the tests' servers say that a program is missing.
            raise CommandError(f"The benchmark starts its own servers, but {error}.") from error

    def profile(self, runner, workload, quick):
        with runner.running([workload.subject]) as (workers, _):
            _, profile = runner.measure(workload, workers, quick=quick, profile=True)
        self.stdout.write(profile)

    def compare(self, runner, workloads, against, delay, beside, quick):
        wanted = {system for workload in workloads for system in workload.others} & set(against)
        others = [name for name in OTHERS if name in wanted and SYSTEMS[name].installed]
        for name in sorted(wanted - set(others)):
            self.stdout.write(f"Left out: {name} is not installed.\n\n")
        subjects = sorted({workload.subject for workload in workloads})
        subjects += [subject + BEFORE for subject in subjects if beside]
        with runner.running(others + subjects, delay / 1000, beside) as (workers, versions):
            self.stdout.write(f"{report.conditions(others, versions, delay)}\n\n")
            if quick:
                self.stdout.write("Quick run: inputs are smaller than the titles say.\n\n")
            self.write_lines(report.header(others))
            for workload in workloads:
                medians, _ = runner.measure(workload, workers, quick=quick)
                self.write_lines(report.rows(workload, medians, others))

    def workloads(self, only):
        names = {name for choice in only for name in GROUPS.get(choice, [choice])}
        chosen = []
        for workload in [WORKLOADS[name] for name in WORKLOADS if name in names]:
            if workload.needs and not find_spec(workload.needs):
                self.stdout.write(f"Left out: {workload.needs} is not installed.\n\n")
            else:
                chosen.append(workload)
        if not chosen:
            raise CommandError("No workload is left to run.")
        return chosen

    def write_lines(self, lines):
        self.stdout.write("\n".join(lines))
        self.stdout.flush()
