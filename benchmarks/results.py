"""The samples of one run, and their medians."""

import statistics
from collections import defaultdict


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


class Results:
    def __init__(self):
        #: By workload, unit and subject.
        self.samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def add(self, case, figures):
        for unit, number in figures.items():
            self.samples[case.workload][unit][case.subject].append(number)

    def of(self, workload, unit):
        """The samples of each subject that has any."""
        return self.samples.get(workload, {}).get(unit, {})

    def medians(self, workload, unit):
        return {name: statistics.median(all_) for name, all_ in self.of(workload, unit).items()}

    def lines(self):
        for workload, units in self.samples.items():
            for unit, subjects in units.items():
                for subject, numbers in subjects.items():
                    median = figure(statistics.median(numbers))
                    spread = f"{figure(min(numbers))} to {figure(max(numbers))}"
                    spread = f"{spread}, {len(numbers)} rounds" if numbers[1:] else "1 round"
                    yield f"{workload:<16}{subject:<10}{median:>10} {unit:<20}({spread})"
