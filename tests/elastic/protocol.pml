// A model of how an elastic job changes its members and passes on its state, for the model checker Spin. It has three
// ranks, two steps and two faults, each of which may strike any process between any two statements. A fault either
// kills a process, or makes it seem dead to the others while it runs on, as one does that is stopped or cut off. Each
// fault also starts a newcomer.
//
// SHRINK selects the mode. Each FLAW takes one safeguard away, to show that the assertions can fail.

#define RANKS 3
#define FAULTS 2
#define PROCESSES (RANKS + FAULTS)
#define STEPS 2
#define EPOCHS 8
#define BIT(process) (1 << (process))
#define COUNT(set) ((set & 1) + (set >> 1 & 1) + (set >> 2 & 1) + (set >> 3 & 1) + (set >> 4 & 1))

mtype = {waiting, running, finished, stopped, initial, whole, nothing};

// The sets are bit masks of processes.
typedef Epoch {
  // The record in the store, and the members that have written their note for this epoch.
  mtype state;
  byte members, source, receivers, step, noted;
  // The group. `reached[n]` has the members that have issued collective n: the set-up, each step, and the last barrier.
  byte reached[STEPS + 2];
  byte sent_weights, sent_step;
}

Epoch chain[EPOCHS];
byte last;
byte started = BIT(RANKS) - 1, seated = BIT(RANKS) - 1, killed, silent, ended;

// An update has two halves, which each add 1 to the weights.
byte weights[PROCESSES], step[PROCESSES];
mtype holding[PROCESSES] = initial;
// The last step whose gradients any group has had from all of its members.
byte furthest;

#define OWN chain[epoch]
#define NEWCOMERS (started & ~seated & ~killed)
#define HAS_FAILED (OWN.noted != 0 || (OWN.members & (killed | silent)) != 0 || \
                    (SHRINK && NEWCOMERS != 0 && COUNT(OWN.members) < RANKS))
#define MERIT(process) (holding[process] == whole -> 1 + step[process] : 0)

// A collective that all members have issued may still fail on some of them, and succeed on the others.
inline collective(number) {
  d_step {
    OWN.reached[number] = OWN.reached[number] | BIT(me);
    if
    :: OWN.reached[number] == OWN.members && number > 0 ->
      // There are never two live groups: one that has a successor gets no further than the step which that repeats.
      assert(last == epoch || number - 1 <= chain[epoch + 1].step || chain[epoch + 1].state == stopped);
      furthest = (number - 1 > furthest -> number - 1 : furthest)
    :: else
    fi
  }
  if
  :: OWN.reached[number] == OWN.members
  :: HAS_FAILED -> goto elect
  fi
}

// The proposal is worked out first and made later, so it may be out of date by then.
inline work_out_proposal() {
  for (other : 0 .. PROCESSES - 1) {
    if
    :: (NEWCOMERS & BIT(other)) != 0 && COUNT(members) < RANKS -> members = members | BIT(other)
    :: else
    fi
  }
  source = me;
  for (other : 0 .. PROCESSES - 1) {
    if
    :: (members & BIT(other)) != 0 && MERIT(other) > MERIT(source) && FLAW != 2 -> source = other
    :: else
    fi
  }
  for (other : 0 .. PROCESSES - 1) {
    if
    :: (members & BIT(other)) != 0 && other != source && FLAW != 3 &&
       (holding[other] != whole || step[other] != step[source]) -> receivers = receivers | BIT(other)
    :: else
    fi
  }
  other = 0
}

active [PROCESSES] proctype Process() provided ((killed & BIT(_pid)) == 0) {
  byte me = _pid, epoch, members, source, receivers, other;
  (started & BIT(me)) != 0 && chain[0].state == running;

follow:
  atomic {
    if
    :: OWN.state == finished || OWN.state == stopped -> goto leave
    :: else
    fi;
    if
    :: (OWN.members & BIT(me)) != 0 && OWN.state == running
    :: (OWN.members & BIT(me)) != 0 && OWN.state == waiting -> goto elect
    :: (OWN.members & BIT(me)) == 0 && last > epoch -> epoch++; goto follow
    :: (OWN.members & BIT(me)) == 0 && last == epoch && (OWN.members & ~killed) == 0 ->
      last++; chain[last].state = stopped; goto leave
    fi
  }

  // The state travels in a collective, and replaces a receiver's only once all of it has arrived.
  d_step {
    if
    :: (OWN.receivers & BIT(me)) == 0 -> holding[me] = whole
    :: else
    fi;
    if
    :: OWN.source == me -> OWN.sent_weights = weights[me]; OWN.sent_step = step[me]
    :: else
    fi
  }
  collective(0);
  if
  :: (OWN.receivers & BIT(me)) != 0 ->
    holding[me] = nothing;
    d_step { weights[me] = OWN.sent_weights; step[me] = OWN.sent_step; holding[me] = whole }
  :: else
  fi;

  do
  :: step[me] < STEPS ->
    // No step has been applied twice or in part, all ranks play the same one, and a fault costs at most one.
    assert(weights[me] == 2 * step[me] && step[me] >= OWN.sent_step && (epoch < last || step[me] + 1 >= furthest));
    collective(1 + step[me]);
    d_step { holding[me] = nothing; weights[me]++ }
    d_step { weights[me]++; step[me]++; holding[me] = whole }
  :: else -> break
  od;
  collective(1 + STEPS);
  atomic {
    assert(weights[me] == 2 * STEPS);
    if
    :: last == epoch -> last++; chain[last].state = finished
    :: else
    fi;
    goto decided
  }

elect:
  OWN.noted = OWN.noted | BIT(me);
  if
  :: last > epoch
  // Only a member that has ended or is silent is not waited for.
  :: atomic {
      last == epoch && (OWN.members & ~OWN.noted & ~killed & ~silent) == 0 &&
      (OWN.state == running || NEWCOMERS != 0) ->
      if
      :: members = OWN.noted & ~killed
      :: members = OWN.noted & ~killed & (~silent | BIT(me))
      fi;
      d_step { work_out_proposal() }
    }
    d_step {
      if
      :: last == epoch || (FLAW == 1 && last == epoch + 1) ->
        last = epoch + 1;
        chain[last].members = members; chain[last].source = source; chain[last].receivers = receivers;
        chain[last].step = step[source];
        if
        :: holding[source] != whole && furthest > 0 -> chain[last].state = stopped
        :: else -> chain[last].state = (SHRINK || COUNT(members) == RANKS -> running : waiting)
        fi;
        seated = seated | members;
        silent = silent & ~OWN.members
      :: else
      fi;
      members = 0; source = 0; receivers = 0
    }
  fi;
decided:
  atomic {
    epoch++;
    if
    :: (OWN.members & BIT(me)) != 0 -> goto follow
    :: else
    fi
  }
leave:
  ended = ended | BIT(me)
}

active proctype Faults() {
  byte count, victim;
  d_step { chain[0].members = BIT(RANKS) - 1; chain[0].receivers = BIT(RANKS) - 2; chain[0].state = running }
  do
  :: atomic {
      count < FAULTS ->
      select (victim : 0 .. RANKS);
      if
      :: killed = killed | BIT(victim)
      :: silent = silent | BIT(victim)
      fi;
      started = started | BIT(RANKS + count);
      count++;
      victim = 0
    }
  :: break
  od
}

// Nothing hangs: once no process can move, all have ended.
active proctype Watch() {
  timeout;
  assert((started & ~killed & ~ended) == 0)
}
