from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from hyperhooks.cli._output import BAD_INPUT, FINE, JsonFlag, print_json
from hyperhooks.files import InputError
from hyperhooks.findings import printable


def command(
    model_dir: Annotated[Path, Option(help="A Hugging Face or geniml directory.")],
    token_corpus: Annotated[Path | None, Option(help="A Parquet file of token ids.")] = None,
    tokenizer: Annotated[Path | None, Option(help="Another tokenizer that should give the same ids.")] = None,
    base_model: Annotated[Path | None, Option(help="An adapter's base model, if it is not found.")] = None,
    universe: Annotated[Path | None, Option(help="geniml: the expected BED file (the bundle's own).")] = None,
    chrom_sizes: Annotated[Path | None, Option(help="geniml: the assembly's chromosome lengths.")] = None,
    assembly: Annotated[str | None, Option(help="geniml: the assembly's name, for the record.")] = None,
    config_name: Annotated[str | None, Option(help="geniml: a file name (config.yaml).")] = None,
    checkpoint_name: Annotated[str | None, Option(help="geniml: a file name (checkpoint.pt).")] = None,
    bundle_universe_name: Annotated[str | None, Option(help="geniml: a file name (universe.bed).")] = None,
    geniml_version: Annotated[str | None, Option(help="geniml: for the record (0.8.4).")] = None,
    gtars_version: Annotated[str | None, Option(help="geniml: for the record (0.10.0).")] = None,
    special_token_count: Annotated[int | None, Option(help="geniml: 0 to 100 (7).")] = None,
    max_universe_records: Annotated[int | None, Option(help="geniml: a limit (5000000).")] = None,
    max_bytes: Annotated[int | None, Option(help="A limit on each file that is read whole (2 GiB).")] = None,
    path_mode: Annotated[str | None, Option(help="redacted (the default in JSON), basename or full.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Check that a checkpoint, config, tokenizer and corpus belong together, without loading them."""
    options = dict(locals())
    del options["as_json"]
    options["path_mode"] = path_mode or ("redacted" if as_json else "full")

    from hyperhooks.bundle import BundleReport, check_bundle
    from hyperhooks.bundle.file import BadFile
    from hyperhooks.report.bundle import print_bundle

    try:
        report = check_bundle(**options)
    except InputError as error:
        if not as_json:
            raise
        print(f"hyperhooks: {printable(str(error))}", file=sys.stderr)
        findings = [error.finding] if isinstance(error, BadFile) else []
        print_json(BundleReport(findings=findings).to_json() | {"ok": False, "error": str(error)})
        return BAD_INPUT
    (print_json if as_json else print_bundle)(report)
    return FINE if report.ok else BAD_INPUT
