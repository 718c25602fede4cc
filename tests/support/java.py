"""Jars from Maven Central, and the options with which a short-lived JVM starts quickly."""

import hashlib
import os
import subprocess

from support import need

QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m"]


def class_path(pom, cache, *options):
    """Maven is slow to start, so its answer is kept for as long as the files that it names."""
    name = f"jars/{hashlib.sha256(repr((pom.read_bytes(), options)).encode()).hexdigest()[:16]}"
    jars = cache.get(name, [])
    if not jars or not all(map(os.path.exists, jars)):
        answer = cache.mkdir("maven") / f"{os.getpid()}.txt"
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"
        command = [need("mvn"), "-B", "-q", "-f", pom, goal, f"-Dmdep.outputFile={answer}"]
        env = os.environ | {"MAVEN_OPTS": " ".join(QUICK_START)}
        subprocess.run([*command, *options], check=True, env=env)
        jars = answer.read_text().split(os.pathsep)
        answer.unlink()
        cache.set(name, jars)
    return os.pathsep.join([".", *jars])
