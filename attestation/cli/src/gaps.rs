/// The first and last of each run that is missing from rising numbers, which count from 1.
pub fn gaps(numbers: impl Iterator<Item = u64> + Clone) -> impl Iterator<Item = (u64, u64)> {
    let due = [1].into_iter().chain(numbers.clone().map(|number| number.saturating_add(1)));
    due.zip(numbers).filter(|(due, found)| due < found).map(|(due, found)| (due, found - 1))
}
