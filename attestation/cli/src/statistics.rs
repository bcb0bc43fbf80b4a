/// The least value that this share of the values does not exceed. NaN if there are none.
pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// The chance that a value of `low` is below one of `high`: 0.5 if they cannot be told apart.
pub fn auc(low: &[f64], high: &[f64]) -> f64 {
    let wins: f64 =
        low.iter().flat_map(|a| high.iter().map(move |b| f64::from(a.total_cmp(b) as i8))).sum();
    0.5 - wins / (2 * low.len() * high.len()) as f64
}

/// Over all pairs that differ in the first value, how much more often the second differs the same
/// way than the other way: 1 if it gives the first away, and 0 if it tells nothing.
pub fn agreement(points: &[(usize, usize)]) -> f64 {
    let pairs = points
        .iter()
        .flat_map(|a| points.iter().filter(|b| a.0 < b.0).map(|b| b.1.cmp(&a.1) as i8));
    let (count, sum) =
        pairs.fold((0.0, 0.0), |(count, sum), sign| (count + 1.0, sum + f64::from(sign)));
    sum / count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_values() {
        assert_eq!(
            [0.0, 0.5, 0.99].map(|share| percentile(&[4.0, 1.0, 3.0, 2.0], share)),
            [1.0, 2.0, 4.0]
        );
        assert_eq!(
            [auc(&[1.0, 2.0], &[3.0]), auc(&[1.0, 3.0], &[2.0]), auc(&[1.0], &[1.0])],
            [1.0, 0.5, 0.5]
        );
        assert_eq!(
            [agreement(&[(1, 11), (2, 12), (5, 15)]), agreement(&[(1, 9), (2, 9)])],
            [1.0, 0.0]
        );
    }
}
