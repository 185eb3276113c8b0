"""Each shard's packages, by what a run would do with them, as far as that is known."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import EPISODES, SCOUTED
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.forecasting.prospects import Prospect, by_filter, by_quota, by_search, observe
from molmo_assets.pipeline.planning import choice_fingerprints, verdicts_file
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.holdout import held_out_of_chosen
from molmo_assets.pipeline.selecting.listed import ListSearch
from molmo_assets.pipeline.selecting.sampling import PackageRef, Pick, QuotaSampler, in_fair_order
from molmo_assets.pipeline.selecting.saved import SavedCatalog
from molmo_assets.sources.packages import Package

_MOST_OBSERVED = 2000


@dataclass
class Outlook:
    wanted: list[Package] = field(default_factory=list)
    unknown: list[Package] = field(default_factory=list)
    """To be scouted, and perhaps then fetched."""
    successes: dict[str, bool | None] = field(default_factory=dict)
    """By id, of the episodes that are known to be chosen."""
    left_out: Counter[str] = field(default_factory=Counter)
    choice: list[str] | None = None


@dataclass
class Survey:
    outlooks: dict[Shard, Outlook]
    prospects: list[Prospect] = field(default_factory=list)
    """What may come on top of the packages that are known to be wanted."""
    doubtful: set[Package] = field(default_factory=set)
    """Wanted ones that a prospect counts too, since a quota reaches them only behind unscouted ones."""
    warnings: list[str] = field(default_factory=list)


def survey(job: Job, saved: SavedCatalog | None = None) -> Survey:
    """It takes over what it needs of `saved`."""

    def adopt(shards: Iterable[Shard]) -> list[Shard]:
        return [shard for shard in dict.fromkeys(shards) if saved and saved.adopt_with_lock(shard)]

    select = job.recipe.select
    if select.episodes:
        return _of_quota(job, adopt)
    if not select.from_:
        adopt(job.listed if select.is_used else ())
        return _of_filter(job)
    search = ListSearch(job)
    for shard, _ in search.unscouted():
        if adopt([shard]):
            search.look_at_scouted(shard)
    return _of_list(search)


def _of_filter(job: Job) -> Survey:
    episode_filter, outlooks, packages = EpisodeFilter(job), {}, dict(every_package(job))
    for shard, listed in packages.items():
        outlooks[shard] = outlook = Outlook(listed)
        judged = PackageTable(verdicts_file(job, shard), EPISODES).rows(listed)
        rejected, rows = {row["episode_id"]: row["reason"] for row in judged if not row["valid"]}, judged
        if job.recipe.select.is_used:
            scouted, listed = (
                PackageTable(job.paths.scouted_file(shard), SCOUTED),
                episode_filter.worth_scouting(shard, listed),
            )
            found = episode_filter.candidates(shard, scouted, listed)
            outlook.unknown, outlook.left_out = episode_filter.unscouted(shard, scouted, listed), found.left_out.counts
            outlook.wanted = [each for each in listed if each.name in found.by_package and each not in outlook.unknown]
            rows = [row for each in found.by_package.values() for row in each]
            if not outlook.unknown:
                outlook.choice = _choice(job, shard, found.by_package, [row["episode_id"] for row in rows])
        outlook.successes = {row["episode_id"]: row["success"] for row in rows if row["episode_id"] not in rejected}
        outlook.left_out.update(rejected[row["episode_id"]] for row in rows if row["episode_id"] in rejected)
    if not (unknown := [(shard, each) for shard, outlook in outlooks.items() for each in outlook.unknown]):
        return Survey(outlooks)
    # A config that is scouted whole says nothing about the others.
    configs = {shard.config for shard, _ in unknown}
    alike = [
        (shard, each)
        for shard in packages
        if shard.config in configs
        for each in episode_filter.worth_scouting(shard, packages[shard])
    ]
    order = in_fair_order(job, alike) if len(alike) > len(unknown) else []
    sample = order[: min(_MOST_OBSERVED, _known_in_a_row(order, {each for _, each in unknown}))]
    return Survey(outlooks, [by_filter(job, unknown, observe(job, episode_filter, sample))])


def _known_in_a_row(order: Sequence[PackageRef], unknown: Container[Package]) -> int:
    """Only the start of the order is a fair sample. What else is known was scouted for a reason."""
    return next((place for place, (_, package) in enumerate(order) if package in unknown), len(order))


def _of_quota(job: Job, adopt: Callable[[Iterable[Shard]], list[Shard]]) -> Survey:
    """The outlooks are as if every package that is not scouted yet gave its full share, so the run may need more."""
    sampler, found = QuotaSampler(job), Survey({})
    outlooks: dict[Shard, Outlook] = defaultdict(Outlook)

    def look_up(package_refs: list[PackageRef]) -> None:
        for shard in adopt(shard for shard, _ in package_refs):
            sampler.forget(shard)

    for split in sorted({shard.split for shard in job.listed}):
        picks = sampler.picks(order := sampler.order(split), look_up)
        for pick in picks:
            outlook = outlooks[pick.shard]
            own = outlook.wanted if pick.episode_id else outlook.unknown
            if pick.package not in own:
                own.append(pick.package)
            if pick.episode_id:
                outlook.successes[pick.episode_id] = pick.success
        if not all(pick.is_judged for pick in picks):
            _add_what_a_quota_lacks(found, sampler, order, picks)
    sampler.require_a_fit()
    for shard, outlook in outlooks.items():
        if "episodes" in (picked := (job.picks or {}).get(shard.key, {})):
            outlook.choice = _choice(job, shard, **picked)
    found.outlooks = {shard: outlooks[shard] for shard in job.listed if shard in outlooks}
    return found


def _add_what_a_quota_lacks(found: Survey, sampler: QuotaSampler, order: list[PackageRef], picks: list[Pick]) -> None:
    job, count = sampler.job, sampler.select.episodes or 0
    unknown = {pick.package: pick.shard for pick in picks if not pick.episode_id}
    if sampler.select.balance:
        unscouted, wanted = [(shard, each) for each, shard in unknown.items()], {pick.package for pick in picks}
        others = order if unknown else [each for each in order if each[1] not in wanted]
        unjudged = count if unknown else sum(not pick.is_judged for pick in picks)
        return found.prospects.append(by_search(job, unscouted, others, count * bool(unknown), unjudged))
    cut = min(_known_in_a_row(order, unknown), len(sampler.reached))
    reached = {package for _, package in order[:cut]}
    sure = [pick for pick in picks if pick.package in reached]
    found.doubtful |= {pick.package for pick in picks if pick.episode_id} - reached
    sample = observe(job, sampler.episode_filter, order[: min(cut, _MOST_OBSERVED)])
    unjudged = sum(not pick.is_judged for pick in sure)
    found.prospects.append(by_quota(job, order[cut:], sample, (count - len(sure)) * bool(unknown), unjudged))


def _of_list(search: ListSearch) -> Survey:
    """As if the episodes that nothing places were in the last package, so the run may need less."""
    job, picks = search.job, search.picks()
    outlooks = {shard: Outlook(unknown=packages) for shard, packages in search.unscouted()}
    for shard, own in picks.items():
        outlook = outlooks.setdefault(shard, Outlook())
        outlook.wanted = [package for package in search.packages[shard] if package.name in own["packages"]]
        outlook.unknown = [package for package in outlook.unknown if package not in outlook.wanted]
        outlook.successes = dict.fromkeys(own["episodes"])
        outlook.choice = None if outlook.unknown else _choice(job, shard, **own)
    outlooks = {shard: outlooks[shard] for shard in job.listed if shard in outlooks}
    unknown = [(shard, each) for shard, outlook in outlooks.items() for each in outlook.unknown]
    prospects = [by_search(job, unknown, unknown, len(search.missing), 0)] if unknown else []
    return Survey(outlooks, prospects, warnings=list(search.warnings()))


def _choice(job: Job, shard: Shard, packages: Iterable[str], episodes: list[str], **more: object) -> list[str]:
    return choice_fingerprints(packages, episodes, **more, heldout=held_out_of_chosen(job, shard, episodes))
