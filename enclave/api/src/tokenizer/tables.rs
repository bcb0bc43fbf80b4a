//! A vocabulary and its merges as flat tables. The loader writes them once, and every cell reads
//! that one copy where it lies.

use std::{cmp::Reverse, sync::Arc};

use serde::{Deserialize, Serialize};

/// Bytes that outlive whoever mapped them.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

const NONE: u32 = u32::MAX;

/// How many rows each table has. The tables follow each other, and then come the pieces' texts.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sizes {
    /// Start and end of its text, and its id. Sorted by text.
    pub pieces: usize,
    /// The row of its piece, its first merge, and its score. One more ends the last id's merges.
    ids: usize,
    /// Right token, rank and result. Sorted by left token, and then by right.
    merges: usize,
}

pub struct Piece {
    pub text: String,
    pub id: u32,
    pub score: f64,
}

/// `merges` are in the order of their ranks. Of two equal pieces or merges, the later counts.
pub fn write(
    mut pieces: Vec<Piece>,
    merges: &[(String, String)],
) -> Result<(Sizes, Vec<u8>), &'static str> {
    pieces.sort_unstable_by(|a, b| (&a.text, b.id).cmp(&(&b.text, a.id)));
    let id = |text: &str| {
        let found =
            pieces.get(pieces.partition_point(|it| *it.text < *text)).filter(|it| it.text == text);
        found.map(|it| it.id).ok_or("a merge is not in the vocabulary")
    };
    let merge = |((left, right), rank): (&(String, String), u32)| {
        Ok::<_, &str>((id(left)?, id(right)?, Reverse(rank), id(&format!("{left}{right}"))?))
    };
    let mut merges: Vec<_> = merges.iter().zip(0..).map(merge).collect::<Result<_, _>>()?;
    merges.sort_unstable();

    let mut ids =
        vec![[NONE, 0, 0, 0]; pieces.iter().map(|it| it.id as usize + 2).max().unwrap_or(0)];
    let (mut words, mut end) = (Vec::new(), 0);
    for (piece, row) in pieces.iter().zip(0..) {
        words.extend([end, end + piece.text.len() as u32, piece.id]);
        end += piece.text.len() as u32;
        ids[piece.id as usize] =
            [row, 0, piece.score.to_bits() as u32, (piece.score.to_bits() >> 32) as u32];
    }
    for (row, id) in ids.iter_mut().zip(0..) {
        row[1] = merges.partition_point(|merge| merge.0 < id) as u32;
    }
    words.extend(ids.as_flattened());
    words
        .extend(merges.iter().flat_map(|&(_, right, Reverse(rank), result)| [right, rank, result]));
    let bytes = words
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .chain(pieces.iter().flat_map(|it| it.text.bytes()));
    Ok((Sizes { pieces: pieces.len(), ids: ids.len(), merges: merges.len() }, bytes.collect()))
}

type Row<const WORDS: usize> = [[u8; 4]; WORDS];

fn words<const WORDS: usize>(row: &Row<WORDS>) -> [u32; WORDS] {
    row.map(u32::from_le_bytes)
}

#[derive(Clone, Copy, Default)]
pub struct Tables<'a> {
    pieces: &'a [Row<3>],
    ids: &'a [Row<4>],
    merges: &'a [Row<3>],
    texts: &'a [u8],
}

impl<'a> Tables<'a> {
    pub fn new(sizes: Sizes, mut bytes: &'a [u8]) -> Option<Self> {
        let mut table = |rows: usize, bytes_each: usize| {
            Some(bytes.split_off(..rows.checked_mul(bytes_each)?)?.as_chunks().0)
        };
        let (pieces, ids, merges) =
            (table(sizes.pieces, 12)?, table(sizes.ids, 16)?, table(sizes.merges, 12)?);
        Some(Self {
            pieces: pieces.as_chunks().0,
            ids: ids.as_chunks().0,
            merges: merges.as_chunks().0,
            texts: bytes,
        })
    }

    fn text_of(&self, piece: &Row<3>) -> &'a [u8] {
        let [start, end, _] = words(piece);
        self.texts.get(start as usize..end as usize).unwrap_or_default()
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        let piece = self
            .pieces
            .get(self.pieces.partition_point(|it| self.text_of(it) < text.as_bytes()))?;
        (self.text_of(piece) == text.as_bytes()).then(|| words(piece)[2])
    }

    pub fn text(&self, id: u32) -> Option<&'a str> {
        let [row, ..] = words(self.ids.get(id as usize)?);
        str::from_utf8(self.text_of(self.pieces.get(row as usize)?)).ok()
    }

    pub fn score(&self, id: u32) -> f64 {
        let [.., low, high] = self.ids.get(id as usize).map_or([0; 4], words);
        f64::from_bits(u64::from(high) << 32 | u64::from(low))
    }

    /// The rank of this pair, and the token that it becomes.
    pub fn merge(&self, left: u32, right: u32) -> Option<(u32, u32)> {
        let first = |id: usize| Some(words(self.ids.get(id)?)[1] as usize);
        let own = self.merges.get(first(left as usize)?..first(left as usize + 1)?)?;
        let [found, rank, result] = words(own.get(own.partition_point(|it| words(it)[0] < right))?);
        (found == right).then_some((rank, result))
    }

    /// The length and id of each piece that `text` starts with, shortest first.
    pub fn prefixes(self, text: impl Iterator<Item = u8>) -> impl Iterator<Item = (usize, u32)> {
        let mut left = self.pieces;
        let narrow = move |(at, byte): (usize, u8)| {
            let before = |bound: Option<u16>| {
                left.partition_point(|it| self.text_of(it).get(at).map(|&it| u16::from(it)) < bound)
            };
            left = left.get(before(Some(byte.into()))..before(Some(u16::from(byte) + 1)))?;
            let shortest = left.first()?;
            Some((self.text_of(shortest).len() == at + 1).then(|| (at + 1, words(shortest)[2])))
        };
        text.enumerate().map_while(narrow).flatten()
    }
}
