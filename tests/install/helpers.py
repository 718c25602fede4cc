import subprocess


def run(*command, expect=0, **options):
    """All that a program printed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout + result.stderr


def old_sessions(project):
    result = project.run("doctor", "--json", expect=None)
    found = [each for each in result.json["checks"] if each["name"] == "old-sessions"]
    assert result.code == (3 if found else 0), result.text
    return found
