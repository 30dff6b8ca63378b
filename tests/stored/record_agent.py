"""Records a stored agent.pt: python tests/stored/record_agent.py SCRIPT.py agent1_NAME.zip

Record one for each new format or script, and never replace one. The archive's comment is what the
script's own `evaluate_run` returned.
"""

import contextlib
import importlib
import json
import sys
import tempfile
import zipfile
from pathlib import Path

path, archive = (Path(name).resolve() for name in sys.argv[1:])
sys.path[:0] = [str(path.parent), str(Path(__file__).resolve().parent.parent)]
script, pictures = importlib.import_module(path.stem), importlib.import_module("pictures")
settings = importlib.import_module("support").SHORT_RUNS[path.stem]
if path.stem in ("linear_q", "lstm_dqn_text"):  # long enough for the score to need the weights
    settings |= dict(total_timesteps=20_000 if path.stem == "linear_q" else 6_000, eval_episodes=20)
if path.stem == "navigation":  # a real room's pictures take megabytes
    script.render_room = importlib.import_module("test_navigation").open_floor

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    pictures.write_resnet(), pictures.write_voc()
    run_dir = script.train(script.Args(**settings))
    scores = script.evaluate_run(run_dir)
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as packed:
        packed.write(run_dir / "agent.pt", "agent.pt")
        packed.comment = json.dumps(scores.get("agent", scores), default=float).encode()
