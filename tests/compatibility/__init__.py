"""What each version saved and offered, in a folder of its own. Later versions must pass these unchanged."""

from pathlib import Path

FOLDER = Path(__file__).parent
