"""Runs a command in this process."""

import argparse

from sennit._cli import bench as command


def bench(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args([str(word) for word in words]))
