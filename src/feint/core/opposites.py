"""English words that embeddings place side by side although they mean otherwise. The lists were written by a model."""

from functools import lru_cache

_NEGATIONS = """
no not nor never neither none nothing nobody nowhere without cannot hardly barely scarcely rarely seldom non nt
lack lacks lacked lacking dont doesnt didnt isnt wasnt arent werent cant wont couldnt wouldnt shouldnt aint nope
"""
_GRAMMAR = """
a an the this that these those i me my mine we us our ours you your yours he him his she her hers it its they them
their theirs who whom whose which what when where why how am is are was were be been being do does did have has had
will would shall should can could may might must and or but if as so than then too of to in on at by for with from
into onto up down out off over under above below before after about against all any some each both more most less least
s t d m ll re ve n ca wo yes
zero one two three four five six seven eight nine ten eleven twelve twenty hundred thousand million billion
"""
# Each word on one side of a bar is opposed to each on the other.
_SIDES = """
good better best great fine nice excellent wonderful terrific superb fantastic marvelous marvellous brilliant amazing
awesome fabulous splendid magnificent perfect lovely pleasant decent outstanding incredible remarkable stunning superior
delightful enjoyable impressive beautiful pretty gorgeous handsome attractive charming positive well okay |
bad worse worst terrible awful horrible horrid horrific horrendous dreadful poor lousy nasty ugly hideous atrocious
appalling mediocre inferior pathetic miserable disgusting rotten negative evil wicked crappy ;
love like enjoy adore admire praise fond affection | hate hatred loathe despise detest criticize criticism blame ;
happy glad joy cheerful pleased delighted satisfied satisfying laugh smile pleasure optimistic optimism hope comedy
comic funny | sad sorrow grief gloomy depressed depressing disappointed disappointing disappointment angry upset cry
frown pain pessimistic pessimism despair tragedy tragic serious ;
interesting exciting fascinating engaging entertaining thrilling lively fun | boring bored dull tedious tiresome bland ;
smart clever intelligent wise bright | stupid dumb foolish silly idiotic ;
success successful succeed win won winner victory triumph gain profit pass | fail failure lose lost loser loss defeat ;
strong strength strengthen powerful | weak weaken feeble ; easy simple | hard difficult complex complicated tough ;
right correct true truth real genuine authentic honest | wrong false lie fake artificial phony left ;
big large huge major maximum wide broad thick fat heavy tall long deep many much |
small little tiny minor minimum narrow thin light short shallow few ;
high upper top rise rose raise increase grow expand improve ascend upward plus add |
low bottom fall fell drop decrease decline reduce shrink worsen descend downward minus subtract remove ;
fast quick rapid accelerate | slow ; early sooner previous former past first | late next latter future last second ;
new young modern fresh junior | old ancient stale senior elderly ; hot warm heat summer | cold cool chilly winter ;
rich wealthy expensive costly wealth | poor cheap poverty ; safe safety secure | dangerous danger risky ;
clean pure | dirty filthy ; light bright white day morning | dark dim black night evening ; wet | dry ;
loud noisy | quiet silent soft ; soft smooth gentle kind polite | hard rough harsh cruel rude ; sweet | sour bitter ;
full | empty ; open | close shut ; near close | far distant ; start begin began | stop end finish ;
accept approve allow permit agree support admit | reject refuse deny forbid ban prohibit oppose ;
buy bought buyer | sell sold seller ; give gave send lend | take took receive borrow ; push | pull ;
come came arrive arrival enter entrance | go went leave depart departure exit ; remember memorable | forget forgot ;
alive live life birth born | dead die death ; friend ally hero peace | enemy foe villain war ; healthy | sick ill ;
always often frequent common usual ordinary | sometimes occasional rare ; same similar | different opposite ;
present presence | absent absence ; public | private ; innocent | guilty ; attack offense | defend defense defence ;
create build | destroy ; ask question | answer ; front forward ahead | back backward behind rear ;
north northern east eastern | south southern west western ; majority | minority ; liberal | conservative ;
man men male boy father son brother husband king actor | woman women female girl mother daughter sister wife queen
actress
"""
_DENIALS = ("un", "in", "im", "il", "ir", "dis", "non", "non-", "anti", "anti-", "mis", "de", "a", "ab", "counter")
_CONTRASTS = [("in", "ex"), ("im", "ex"), ("in", "out"), ("over", "under"), ("up", "down"), ("pre", "post")]
_CONTRASTS += [("in", "de"), ("en", "dis"), ("en", "de"), ("sub", "super"), ("micro", "macro"), ("hyper", "hypo")]
_ENDINGS = ("s", "es", "d", "ed", "ing", "ly", "y", "r", "er", "st", "est", "ness", "ful", "fully", "able", "ity")

_NEGATING = frozenset(_NEGATIONS.split())
_FIXED = frozenset(_GRAMMAR.split())
_PAIRS = [tuple(frozenset(side.split()) for side in pair.split("|")) for pair in _SIDES.split(";")]


def is_literal(word: str) -> bool:
    """Whether it is a negation or holds a digit, so that no other spelling can be trusted to mean the same."""
    word = word.lower()
    return word in _NEGATING or word.endswith(("n't", "n\u2019t")) or any(map(str.isdigit, word))


def has_synonyms(word: str) -> bool:
    """Whether it is none of those, nor a pronoun, a preposition or the like."""
    return not is_literal(word) and word.lower() not in _FIXED


def opposed(first: str, second: str) -> bool:
    """Whether one word seems to deny the other: by a prefix, by -less, or by the list of opposites."""
    first, second = first.lower(), second.lower()
    if ("less" in first[3:]) != ("less" in second[3:]):
        return True
    return bool(_denied(first) & _senses(second) or _denied(second) & _senses(first))


@lru_cache(maxsize=1 << 15)
def _senses(word: str) -> frozenset[str]:
    """The word, what it may be formed from, and the sides that it is on."""
    stems = {word} | {word.removesuffix(ending) for ending in _ENDINGS if len(word) > len(ending) + 2}
    for stem in stems - {word}:
        stems |= {stem + "e", stem + "le", stem[:-1] + "y" if stem[-1] == "i" else stem}
        stems |= {stem[:-1]} if stem[-1] == stem[-2] else set()
    sides = {f"{number} {side}" for number, pair in enumerate(_PAIRS) for side in (0, 1) if stems & pair[side]}
    return frozenset(stems | sides)


@lru_cache(maxsize=1 << 15)
def _denied(word: str) -> frozenset[str]:
    """The senses that the word is opposed to."""
    bases = [word.removeprefix(start) for start in _DENIALS if word.startswith(start) and len(word) > len(start) + 2]
    bases += [other + word.removeprefix(start) for start, other in _CONTRASTS if word.startswith(start)]
    sides = {f"{sense[:-1]}{1 - int(sense[-1])}" for sense in _senses(word) if " " in sense}
    return frozenset(sides.union(*map(_senses, bases)))
