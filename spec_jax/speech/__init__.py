"""Transcription with Whisper: from a recording to timed text."""
