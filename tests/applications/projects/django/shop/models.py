from django.db import models
from pgcrypto.fields import EmailPGPSymmetricKeyField


class Team(models.Model):
    name = models.TextField()


class Player(models.Model):
    name = models.TextField(unique=True)
    team = models.ForeignKey(Team, models.CASCADE, null=True)
    mentor = models.ForeignKey("self", models.SET_NULL, null=True)
    email = EmailPGPSymmetricKeyField(null=True)
