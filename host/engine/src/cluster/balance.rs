//! Which shards a host should give up or take. Only a surplus ever moves.

use super::SHARDS;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Trade {
    pub give: Vec<u32>,
    pub take: Vec<u32>,
}

/// `place` is the host's among the `hosts` that run the pipeline, if it is one of them.
pub(super) fn trade(place: Option<usize>, hosts: usize, held: &[u32], free: &[u32]) -> Trade {
    let shards = SHARDS as usize;
    let share = place.map_or(0, |place| shards / hosts + usize::from(place < shards % hosts));
    Trade {
        give: held.iter().copied().skip(share).collect(),
        take: free.iter().copied().take(share.saturating_sub(held.len())).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hosts come and go, and trade in any order.
    #[test]
    fn shares_end_even_and_no_more_moves_than_must() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut hosts, mut owners) = (vec![0_u32], [None; SHARDS as usize]);
            for newcomer in 1..30 {
                if hosts.len() > 1 && random.bool() {
                    let gone = hosts.remove(random.usize(..hosts.len()));
                    owners = owners.map(|owner| owner.filter(|owner| *owner != gone));
                } else {
                    hosts.insert(random.usize(..=hosts.len()), newcomer);
                }
                let of = |owners: &[Option<u32>], owner| {
                    (0..SHARDS).filter(|&shard| owners[shard as usize] == owner).collect::<Vec<_>>()
                };
                let (before, mut places) = (owners, (0..hosts.len()).collect::<Vec<_>>());
                for _round in 0..2 {
                    random.shuffle(&mut places);
                    for &place in &places {
                        let (host, free) = (Some(hosts[place]), of(&owners, None));
                        let Trade { give, take } =
                            trade(Some(place), hosts.len(), &of(&owners, host), &free);
                        give.into_iter().for_each(|shard| owners[shard as usize] = None);
                        take.into_iter().for_each(|shard| owners[shard as usize] = host);
                    }
                }
                assert!(of(&owners, None).is_empty(), "seed {seed}");
                for &host in &hosts {
                    let (had, has) = (of(&before, Some(host)), of(&owners, Some(host)));
                    assert!(has.len().abs_diff(SHARDS as usize / hosts.len()) <= 1, "seed {seed}");
                    let kept = had.iter().filter(|shard| has.contains(shard)).count();
                    assert_eq!(kept, had.len().min(has.len()), "seed {seed}");
                }
            }
        }
    }
}
