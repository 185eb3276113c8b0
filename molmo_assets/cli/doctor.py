"""The doctor command."""

from dataclasses import asdict

import typer

from molmo_assets.cli.options import HomeOption, JsonOption
from molmo_assets.cli.output import show, show_json


def doctor(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Check the decoders, GPU, executors, token, hub and disk. Fails only for what the home's recipes need."""
    from molmo_assets.demo.source import SAMPLE_REPO
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.inspecting.doctor import examine

    located, findings = Home.locate(home), []
    for finding in examine(located, served_here=[SAMPLE_REPO]):
        findings.append(finding)
        if not as_json:
            show(f"{finding.state:8} {f'{finding.check} {finding.subject}'.strip()}: {finding.detail}")
            show(*([f"{'':8} {finding.remedy}"] if finding.remedy else []))
    is_ok = all(finding.state != "broken" for finding in findings)
    if as_json:
        show_json({"home": located.root, "ok": is_ok, "findings": [asdict(finding) for finding in findings]})
    if not is_ok:
        raise typer.Exit(1)
