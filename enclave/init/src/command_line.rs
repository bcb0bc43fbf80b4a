//! Init's words on the kernel's command line, which is measured.

use anchorite_text::Hex;
use anyhow::{Context, Result, bail};

#[derive(Debug, Default, PartialEq)]
pub struct CommandLine {
    pub simulated: bool,
    /// The launcher is on another machine.
    pub remote: bool,
    pub gpu_volume: Option<Volume>,
}

/// This many 4096-byte blocks, followed by their hash tree.
#[derive(Debug, PartialEq)]
pub struct Volume {
    pub root_hash: Hex<32>,
    pub blocks: u32,
}

impl CommandLine {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parsed = Self::default();
        for word in text.split_whitespace().filter_map(|word| word.strip_prefix("anchorite.")) {
            match word.split_once('=') {
                Some(("platform", "simulated")) => parsed.simulated = true,
                Some(("launcher", "remote")) if cfg!(feature = "cloud") => parsed.remote = true,
                Some(("gpu", value)) if cfg!(feature = "gpu") => {
                    parsed.gpu_volume =
                        Some(volume(value).context("`anchorite.gpu` is not HASH:BLOCKS")?)
                }
                _ => bail!("the command line has the unknown word `anchorite.{word}`"),
            }
        }
        Ok(parsed)
    }
}

fn volume(text: &str) -> Option<Volume> {
    let (hash, blocks) = text.split_once(':')?;
    Some(Volume { root_hash: hash.parse().ok()?, blocks: blocks.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_word_chooses_the_simulator() {
        let line =
            format!("quiet anchorite.platform=simulated anchorite.gpu={}:7\n", "ab".repeat(32));
        let gpu_volume = Some(Volume { root_hash: Hex([0xab; 32]), blocks: 7 });
        assert_eq!(
            CommandLine::parse(&line).unwrap(),
            CommandLine { simulated: true, remote: false, gpu_volume }
        );
        assert_eq!(
            CommandLine::parse("x=anchorite.platform=simulated").unwrap(),
            CommandLine::default()
        );
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let mut damaged = line.clone();
            let at = rng.usize(..line.len());
            damaged.replace_range(at..=at, &rng.char(..'\u{100}').to_string());
            if CommandLine::parse(&damaged).is_ok_and(|parsed| parsed.simulated) {
                assert!(
                    damaged.split_whitespace().any(|word| word == "anchorite.platform=simulated")
                );
            }
        }
    }
}
