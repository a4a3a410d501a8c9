"""The numbers that tune the default fit, each with what it trades. The parts in `members` hold their own priors.

None is derived: each was chosen on the tuning problems of `benchmarks/`. Read them as `tuning.NAME`, so that
`benchmarks/ablation.py` can change one at a time.
"""

from typing import NamedTuple


class Budget(NamedTuple):
    evaluations: int
    """The most that any candidate gets. More buy a little accuracy, in proportion to nothing but time."""
    first_step: float = 1.0
    """In strides. A short one suits a start that is nearly right."""
    review: int = 0
    """After this many evaluations only the best candidates go on. Sooner is quicker, but may drop a slow starter."""


# The search

AVERAGED = Budget(evaluations=35, review=12)
WITH_CATEGORIES = Budget(evaluations=55, review=14)
"""The places of the levels settle slowly. Yet more evaluations lose coverage."""
SINGLE = Budget(evaluations=25, review=6)
"""For `average=False`."""
STATIONARY = Budget(evaluations=35, review=6)
"""For a named kernel."""
POLYNOMIAL = Budget(evaluations=12)
WARM = Budget(evaluations=6, first_step=0.1)
MORE_ROWS = Budget(evaluations=20, first_step=0.2, review=12)
"""For members that were chosen on a subset of the rows, on the next larger subset."""
MANY_MORE_ROWS = Budget(evaluations=8, first_step=0.2)
"""The same, from `MANY_ROWS` on."""
MANY_ROWS = 800
LEAST_GAIN, LEAST_GAIN_PER_ROW = 0.06, 5e-4
"""A search stops once four evaluations gain less log-likelihood than the larger. Less is slower, for no gain."""
LONGEST_START, START_RATIO, MOST_STARTS = 2.0, 3.0, 8
"""Lengthscales are tried from this multiple of the usual one, falling by this ratio to the runs' spacing."""
SCREENING_ROWS, SCREENING_ROWS_PER_INPUT = 250, 12
"""Candidates are compared on a subset of the larger size. Fewer rows are quicker, but favour simple members."""
SUBSET_GROWTH, WORTHWHILE_SUBSET = 3, 1.6
"""Each subset is this many times the last, and is skipped unless the whole is this many times larger still."""
SCARCE_ROWS = 12
"""Up to this many, the boundaries' samples help to shape the members. With more, they only make them too sure."""
SAMPLES_WORTH = 0.3
"""All the `BoundarySamples` together steer a fit as much as this share of the runs. More fits the face, not the box."""
BATCH_ENTRIES = 2_000_000
"""Members times rows squared. A larger batch saves no time, as the linear algebra then dominates, and takes memory."""
TILE = 300
"""Covariance tiles of this side stay in the cache."""

# Which members are tried

ROWS_PER_COEFFICIENT = 4
"""A plane needs this many rows for each of its coefficients. With fewer, it leaves the kernel too little to go on."""
POLYNOMIAL_SLACK = 3.0
"""A polynomial is tried if its own squared error is within this factor of the best score. More only costs time."""
MOST_FACES = 4
"""For a departure or a plane. Each doubles the projections that a point needs."""
LOG_ODDS_OF_LOG_INPUT = 10.0
"""A column is logged if a log-uniform design makes its runs this much likelier. Less logs some uniform designs."""
PADDING_GAPS = 2.0
"""With no bounds, a warp's box reaches this many gaps between runs past them. Less puts its pole beside a run."""
MANY_SLOPES = 10
"""With gradients in more columns, lengthscales start from the slopes, and variances are checked on whole runs."""
WIDE_ROWS = 1500
"""With more rows that can be reduced, only the members that allow it are tried, since the others are too slow."""

# Weights

PROBES = 128
"""Points at which a member's variance is averaged. Fewer miss narrow regions, and more slow every fit."""
LEFT_OUT_SHARE = 1 / 3
"""The power of the leave-one-out error in a score. It is noisier than a member's own variance, but cannot flatter."""
FORGIVEN = 0.35
"""The power of its allowance for tuning that a score is spared. With none, simple members win too often."""
WITNESSES, WITNESS_ERRORS = 3, 2.5
"""A map is marked down if it lies this many of their errors from each of the best others. Less loses its gains."""
WILD = 0.1
"""Nor is it marked down within this share of the output's spread of one. Less takes weight from accurate maps."""
OUTCLASSED = 20.0
"""A member whose error is this many times a map's is no witness against it. Beside a pole, they are all wrong."""
MOST_MISS = 1e-3
"""The share of the spread by which the nugget may take a mean off an exact run before the member's score suffers."""
MOST_MEMBERS, MOST_MEMBERS_FOR_MANY_ROWS, ROWS_FOR_FEWER_MEMBERS = 4, 2, 1000
"""More members are a little more accurate, and every prediction pays for each."""
SURVIVORS, RIVALS = 5, 2
"""The candidates that go on after the review, and with `average=False`. Fewer are quicker, but lose slow starters."""
LEAST_WEIGHT = 0.03
"""So light a member barely moves the mean, but its disagreement still widens the intervals where that is needed."""
HOPELESS = 10.0
"""A member whose score is this many times the best loses weight quickly, since it may be wild."""
NEGLIGIBLE_WEIGHT = 0.002
MOST_LOG_RATIO = 5.0
"""Of a score to the best. So one output for which a member fails does not bar it from the neighbours."""

# Intervals

OPTIMISM, MOST_LOG_OPTIMISM = 4.0, 12.0
"""A variance is multiplied by exp(OPTIMISM unknowns / rows), up to a limit. Less loses coverage with few runs."""
FOLDS, REFITS, REFIT = 4, 3, Budget(evaluations=10, first_step=0.5)
"""The leading member is tuned again without each of a few folds of the runs. More refits barely help the coverage."""
MOST_REFITTED_ROWS = 300
"""With more, the refits differ too little to be worth their time."""
MEASURED_OPTIMISM = 0.2
"""The power of the allowance for tuning that the refits replace. More loses coverage at 2 d and 5 d runs."""
MOST_FRAGILITY = 1e3
"""The most by which the refits widen a variance. One that is wild says nothing more."""
FLOOR_ROWS, FLOOR_FADING_ROWS = 4, 2.0
"""Up to d + 4 rows the stated error is at least the spread over their number. That floor then falls by e per 2 rows."""
MOST_ROUND_OFF = 1e-3
"""The share of the output's spread to which that floor may raise the deviation at an exact run."""
ROTATED_WIDENING = 2.0
"""On a variance that was checked on whole runs, for a member whose directions came from the run left out too."""
SCARCE_WIDENING = 36.0
"""On a variance from the boundaries' samples: off a face the simulator may vary more, and two runs be alike."""
UNBOUNDED = 1e8
"""On a variance that the data say nothing about."""
FEW_LEVELS, LEAST_GRID_RUNS = 4, 8
"""A column with up to this many levels, among at least this many runs, may hide a wave between them."""
GRID_WEIGHT, GRID_WIDENING = 0.02, 5.0
"""Of the member that allows for such a wave. More weight would spoil the mean, so its variance makes up for it."""

# Noise

LEAST_NOISY_ROWS = 6
"""Noise is looked for only in a kind of row of which there are this many."""
NOISE_GAIN, OVERWHELMING_NOISE_GAIN = 3.0, 21.0
"""The log-likelihood that noise must add: odds of 20 to 1. Less takes unresolved detail for noise."""
NOISE_SHARE = 0.25
"""Of the leave-one-out variance, what noise must explain, unless its gain is overwhelming."""
RESOLVED_SHARE = 0.5
"""Noise is refused if an exact member's squared error is below this share of its variance."""
CROWD_SHARE, CROWD_WIDTH = 0.25, 0.1
"""Noise is refused if this share of the values lie within this many of its deviations, which it would scatter."""
HOPEFUL_NOISE = 1.0
"""At the review, a twin with noise goes on if its log-likelihood is within this of the exact one's."""
NOISE_COST, MANY_SLOPES_NOISE_COST = 2.0, 0.9
"""Noise is kept unless it multiplies the best score by this, or among many slopes the left-out error by this."""
NOISE_PULL, SIGNAL_PULL = 0.5, 1.0
"""The priors on the log variances of announced noise and of a noisy GP rise at these rates. Less loses coverage."""
NOISY_WIDENING = 1.5
"""On the variance of a noisy fit. Skewed noise, and weights that come from the same runs, bias its mean."""
MOST_NOISE_ALLOWANCE = 3.0
"""Up to this, the factor on a noisy GP's variance is on its noise too. More widens the intervals at the runs."""
VARYING_NOISE_GAIN = 0.5
"""The log evidence that noise which varies must add to that of one number. Less lets constant noise wobble."""
SPARED_SHARE = 1e-3
"""Noise that was only noticed is refused if the median run has under this share of the mean variance."""
VARYING_NOISE_COST = 2.0
"""Without replicates, it must not multiply the squared leave-one-out error by more. Less drops real patterns."""
POSSIBLE_NOISE_ODDS, POSSIBLE_NOISE_WIDENING = 0.05, 2.0
"""At lower odds there is none. A mean that passes through a run has that run's noise, and a new run has its own."""
POSSIBLE_NOISE_TRUST = 0.25
"""The power of the likelihood in those odds. The member was tuned to do without noise, which counts against it."""
LEAST_EXPLAINING_RUNS = 3
"""With fewer runs off the boundaries, noise would explain anything, so a gap from one is taken for a mistake."""
EXPLAINED_DEVIATIONS, EXPLAINED_LOSS = 3.0, 7.0
"""A gap from a boundary is noise if a deviation of a third of it costs the runs' log-likelihood less than 7."""

# Later runs

SURPRISE_DEVIATIONS, SURPRISE_SHARE = 5.0, 0.5
"""A run does not suit a map if it lands this many deviations out, and this share of the latent values' range."""

# Warnings

DETACHED_RUNS_PER_INPUT = 5
"""With fewer runs, a correct boundary often looks detached by chance."""
DETACHED_STEEPNESS, DETACHED_WEIGHT = 5.0, 0.5
"""A boundary is suspect if members with this much weight bend towards it by this log factor."""
DETACHED_DISTANCE, DETACHED_CHANGE = 0.03, 0.2
"""It is then reported if, this share of the way into the box, the mean has made this share of its change."""

# Outputs that share their members

FEW_OUTPUTS = 6
"""Up to this many are each fitted apart, which is more accurate and takes a fit for each."""
REPRESENTATIVES = 5
"""The outputs that are fitted for the rest. Each costs a fit."""
LIKENESS, MOST_UNLIKE = 0.9, 32
"""An output whose correlation with every other is below this is fitted apart, if there are at most this many such."""
MOST_SHARED_MEMBERS, SHARED_ENTRIES = 8, 40_000_000
"""The members that outputs share, and fewer if rows times outputs times members would pass this, to save memory."""
FEW_SHARED_ROWS = 8
"""An output that is missing from all but fewer runs than this is given at least some of the members' variance."""
LEAST_SHARED_GAIN = 0.01
"""In the outputs' mean log score, for one more member to be kept."""
TRIAL_OUTPUTS = 128
"""The outputs on which those members are chosen."""
SHARED_PROBES, SHARED_PROBES_TOLERANCE = 32, 50.0
"""Shared members are compared at the first probes, unless the rest and the edges show this many times the variance."""
NEAR_OUTPUTS = 0.15
"""Scores are smoothed over about this share of the outputs. Less gives kinks in curves, and more blurs a front."""

# The blend with principal components

MOST_BLENDED_OUTPUTS, MOST_BLENDED_RUNS = 12, 500
"""Each output costs a stationary fit. On curves, the outputs' own GPs are several times better than the components'."""
MOST_BLENDED_SHARE = 0.5
"""The intervals are those of the outputs' own GPs, so these must keep most of the say."""
LEAST_BLEND_GAIN = 0.05
"""In the mean squared leave-one-out error. A smaller one is not worth the slower predictions."""
