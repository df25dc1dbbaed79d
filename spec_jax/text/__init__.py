"""From prompts to ids, and from ids to text."""
