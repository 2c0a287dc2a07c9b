"""`accelerate launch`."""

import sys
from logging import getLogger

from paceline.cli.launch import launch_command, launch_command_parser
from paceline.cli.main import main as paceline
from paceline.compat.refusals import stand_ins


def main() -> None:
    sys.exit(paceline(["launch", *sys.argv[1:]]))


logger = getLogger(__name__)
globals().update(
    stand_ins(
        "CHILD_STDERR_CHUNK_SIZE CHILD_STDERR_TAIL_CHUNKS CustomHelpFormatter FORMAT clean_option "
        "deepspeed_launcher multi_gpu_launcher options_to_group= sagemaker_launcher simple_launcher tpu_launcher "
        "tpu_pod_launcher"
    )
)

if __name__ == "__main__":
    main()
