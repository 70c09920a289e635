"""Attacks against defenses, by the rules of the NIPS competitions of 2017 and 2018. See docs/tournament.md."""

from feint.tournament.calls import export, play
from feint.tournament.entries import Attacker, Defender
from feint.tournament.standings import Standings

__all__ = ["Attacker", "Defender", "Standings", "export", "play"]
