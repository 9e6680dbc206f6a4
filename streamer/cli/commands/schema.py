import json

import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of the records in the predictions topic."""
    from streamer.formats.output_records import build_json_schema

    click.echo(json.dumps(build_json_schema(), indent=2))
