// A model of how an elastic job changes its members and passes on its state, for the model checker Spin. It has three
// ranks, two steps and two faults. A fault kills any process at any moment, or makes it seem dead to the others while it
// runs on, as one does that is stopped or cut off. Either starts a newcomer. Or else it interrupts an update halfway.
//
// SHRINK selects the mode. Each FLAW but 0 takes one safeguard away, to show that the assertions can fail.

#define RANKS 3
#define FAULTS 2
#define PROCESSES (RANKS + FAULTS)
#define STEPS 2
#define EPOCHS 6
#define BIT(process) (1 << (process))
#define HAS(set, process) (((set) & BIT(process)) != 0)
#define COUNT(set) ((set & 1) + (set >> 1 & 1) + (set >> 2 & 1) + (set >> 3 & 1) + (set >> 4 & 1))

mtype = {waiting, running, finished, stopped, initial, whole, nothing, following, in_collective, electing, proposing};

// The sets are bit masks of processes.
typedef Epoch {
  // The record in the store, and the members that have written their note for this epoch.
  mtype state;
  byte members, source, receivers, step, noted;
  // The group. `reached[n]` has the members that have issued collective n: the set-up, each step, and the last barrier.
  byte reached[STEPS + 2];
  byte sent_weights;
}

// A process that has not started or has ended is all zeros.
typedef Process {
  mtype doing, holding;
  byte epoch, collective, step;
  // An update has two halves, which each add 1.
  byte weights;
  // Its proposal for the next epoch.
  byte members, source, receivers, next_step;
  bool stops;
}

Epoch chain[EPOCHS];
Process all[PROCESSES];
byte last, faults, started, newcomers, killed, silent;
// The last step whose gradients any group has had from all of its members.
byte furthest;
hidden byte other, oldest;

#define ME all[_pid]
#define OWN chain[ME.epoch]
#define NEXT chain[ME.epoch + 1]
#define MERIT(process) (all[process].holding == whole -> 2 + all[process].step : all[process].holding == initial)
#define HAS_ENDED (chain[last].state == finished || chain[last].state == stopped)
#define MAY_FAIL (OWN.noted != 0 || (OWN.members & (killed | silent)) != 0 || \
                  (SHRINK && newcomers != 0 && COUNT(OWN.members) < RANKS))

inline withdraw(process) {
  all[process].members = 0; all[process].source = 0; all[process].receivers = 0; all[process].next_step = 0;
  all[process].stops = 0
}

inline erase(process) {
  all[process].doing = 0; all[process].holding = 0; all[process].epoch = 0; all[process].collective = 0;
  all[process].step = 0; all[process].weights = 0; withdraw(process)
}

inline start(process) {
  all[process].doing = following; all[process].holding = initial; started++
}

inline issue(number) {
  ME.doing = in_collective;
  ME.collective = number;
  OWN.reached[number] = OWN.reached[number] | BIT(_pid);
  if
  :: number > 0 ->
    // No step has been applied twice or in part, and a fault costs at most one step.
    assert(ME.weights == 2 * ME.step && (ME.epoch < last || ME.step >= furthest));
    if
    :: OWN.reached[number] == OWN.members ->
      // There are never two live groups: one that has a successor gets no further than the step which that repeats.
      assert(ME.epoch == last || ME.step <= NEXT.step || NEXT.state == stopped);
      furthest = (ME.epoch == last -> ME.step : furthest)
    :: else
    fi
  :: else
  fi
}

inline write_note() {
  ME.doing = electing; ME.collective = 0; OWN.noted = OWN.noted | BIT(_pid)
}

inline follow() {
  if
  :: OWN.state == finished || OWN.state == stopped -> erase(_pid)
  :: HAS(OWN.members, _pid) && OWN.state == waiting -> write_note()
  :: HAS(OWN.members, _pid) && OWN.state == running ->
    ME.holding = (HAS(OWN.receivers, _pid) -> ME.holding : whole);
    OWN.sent_weights = (OWN.source == _pid -> ME.weights : OWN.sent_weights);
    issue(0)
  :: else -> erase(_pid)  // It has been evicted.
  fi
}

inline advance() {
  ME.epoch++; withdraw(_pid); follow()
}

inline work_out_proposal() {
  ME.doing = proposing;
  ME.source = _pid;
  for (other : 0 .. PROCESSES - 1) {
    ME.members = ME.members | (HAS(newcomers, other) && COUNT(ME.members) < RANKS -> BIT(other) : 0);
    ME.source = (HAS(ME.members, other) && MERIT(other) > MERIT(ME.source) -> other : ME.source)
  }
  for (other : 0 .. PROCESSES - 1) {
    if
    :: HAS(ME.members, other) && other != ME.source && ((all[other].step != all[ME.source].step && FLAW != 2) ||
       (all[other].holding != whole && FLAW != 3)) -> ME.receivers = ME.receivers | BIT(other)
    :: else
    fi
  }
  ME.next_step = all[ME.source].step;
  ME.stops = all[ME.source].holding == nothing || (all[ME.source].holding == initial && furthest > 0)
}

// This is the store's `set_if_absent`.
inline propose() {
  if
  :: ME.epoch == last || (FLAW == 1 && ME.epoch + 1 == last) ->
    last = ME.epoch + 1;
    NEXT.members = ME.members; NEXT.source = ME.source; NEXT.receivers = ME.receivers; NEXT.step = ME.next_step;
    NEXT.state = (ME.stops -> stopped : (SHRINK || COUNT(ME.members) == RANKS -> running : waiting));
    for (other : 0 .. PROCESSES - 1) { all[other].epoch = (HAS(newcomers & ME.members, other) -> last : all[other].epoch) }
    newcomers = newcomers & ~ME.members;
    silent = silent & ~OWN.members
  :: else
  fi
}

// Drops what can no longer matter, so that the search meets equal states: the epochs that all processes have left, and
// the proposals that have come too late.
inline forget() {
  oldest = last;
  for (other : 0 .. PROCESSES - 1) {
    oldest = (all[other].doing != 0 && !HAS(newcomers, other) && all[other].epoch < oldest -> all[other].epoch : oldest);
    if
    :: all[other].doing == proposing && all[other].epoch < last && FLAW != 1 -> all[other].doing = electing; withdraw(other)
    :: else
    fi
  }
  for (other : 0 .. PROCESSES - 1) { all[other].epoch = (all[other].epoch < oldest -> 0 : all[other].epoch - oldest) }
  c_code {
    memmove(now.chain, now.chain + oldest, (EPOCHS - oldest) * sizeof(now.chain[0]));
    memset(now.chain + EPOCHS - oldest, 0, oldest * sizeof(now.chain[0]));
  }
  last = last - oldest
}

active [PROCESSES] proctype Rank() {
  do
  // A newcomer waits for a seat. It stops a job whose members have all been killed.
  :: d_step {
      ME.doing == following && (!HAS(newcomers, _pid) || HAS_ENDED) ->
      ME.epoch = (HAS(newcomers, _pid) -> last : ME.epoch); follow(); forget()
    }
  :: d_step {
      ME.doing == following && !HAS_ENDED && (chain[last].members & ~killed) == 0 ->
      last++; chain[last].state = stopped; forget()
    }

  // A collective that all members have issued may still fail on some of them, and succeed on the others.
  :: d_step { ME.doing == in_collective && MAY_FAIL -> write_note() }
  :: atomic {
      ME.doing == in_collective && OWN.reached[ME.collective] == OWN.members ->
      if
      :: ME.collective == 0 && HAS(OWN.receivers, _pid) ->
        ME.weights = OWN.sent_weights; ME.step = OWN.step; ME.holding = whole; issue(1 + ME.step)
      :: ME.collective == 0 && !HAS(OWN.receivers, _pid) -> issue(1 + ME.step)
      :: ME.collective > 0 && ME.step < STEPS -> ME.weights = ME.weights + 2; ME.step++; issue(1 + ME.step)
      :: ME.collective > 0 && ME.step < STEPS && faults < FAULTS ->
        faults++; ME.weights++; ME.holding = nothing; write_note()
      :: ME.collective > 0 && ME.step == STEPS ->
        if
        :: ME.epoch == last -> last++; NEXT.state = finished
        :: else
        fi;
        if
        :: NEXT.state == finished -> erase(_pid)
        :: else -> write_note()
        fi;
        d_step { forget() }
      fi
    }

  // Only a member that is dead or silent is not waited for. The proposal may be out of date by the time it is made.
  :: d_step { ME.doing == electing && ME.epoch < last -> advance(); forget() }
  :: atomic {
      ME.doing == electing && ME.epoch == last && (OWN.members & ~OWN.noted & ~killed & ~silent) == 0 &&
      (OWN.state == running || newcomers != 0) ->
      if
      :: ME.members = OWN.noted & ~killed
      :: ME.members = OWN.noted & ~killed & (~silent | BIT(_pid))
      fi;
      d_step { work_out_proposal() }
    }
  :: d_step { ME.doing == proposing -> propose(); advance(); forget() }
  od
}

active proctype Launcher() {
  byte victim;
  d_step {
    chain[0].state = running; chain[0].members = BIT(RANKS) - 1; chain[0].receivers = BIT(RANKS) - 2;
    start(0); start(1); start(2)
  }
  do
  :: atomic {
      faults < FAULTS && chain[last].state != finished ->
      select (victim : 0 .. RANKS);
      if
      :: all[victim].doing != 0 -> killed = killed | BIT(victim); newcomers = newcomers & ~BIT(victim); erase(victim)
      :: all[victim].doing != 0 -> silent = silent | BIT(victim)
      :: else
      fi;
      faults++; newcomers = newcomers | BIT(started); start(started); victim = 0;
      d_step { forget() }
    }
  // Nothing hangs: once no process can move, all have ended.
  :: timeout ->
    for (victim : 0 .. PROCESSES - 1) { assert(all[victim].doing == 0) }
    break
  od
}
