from streamer.cli.main import main

main(prog_name="streamer")
