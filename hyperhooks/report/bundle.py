"""A bundle check in the terminal."""

from __future__ import annotations

from hyperhooks.bundle import BundleReport
from hyperhooks.report.table import print_table


def print_bundle(report: BundleReport) -> None:
    print_table(
        ("Check", "Status", "Reason"), [(each.name, each.status, each.reason) for each in report.checks]
    )
    for finding in report.findings:
        print(f"\n{finding}")
    print("\nNo check found an error." if report.ok else f"\nThe bundle fails: {', '.join(report.errors)}.")
