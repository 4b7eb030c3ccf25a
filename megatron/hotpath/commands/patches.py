"""`hotpath patches`: list what each patch does to the Megatron that a job here would import."""

import argparse
import json

from megatron.hotpath.doctor.survey import survey_patches
from megatron.hotpath.reports.views.patches import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "HOTPATH_DEVICE, HOTPATH_DISABLE and HOTPATH_ENABLE apply as they do in a job."


def main(args: argparse.Namespace) -> int:
    survey = survey_patches()
    print(json.dumps(survey, indent=2) if args.json else describe(survey))
    return 0
