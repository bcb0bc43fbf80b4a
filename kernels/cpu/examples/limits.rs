//! Measures what this machine can do at best, on all cores, and prints it as JSON.

use std::{hint::black_box, thread, time::Instant};

/// The best of five tries. `work` returns how many units it did.
fn rate(work: impl Fn(usize, usize) -> usize + Sync) -> f64 {
    let (threads, work) = (thread::available_parallelism().map_or(1, usize::from), &work);
    let once = |_| {
        let started = Instant::now();
        let units: usize = thread::scope(|scope| {
            let all: Vec<_> = (0..threads).map(|n| scope.spawn(move || work(n, threads))).collect();
            all.into_iter().filter_map(|thread| thread.join().ok()).sum()
        });
        units as f64 / started.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(0.0, f64::max)
}

fn main() {
    use std::arch::x86_64::*;
    const ROUNDS: usize = 20_000_000;
    const CHAINS: usize = 12;

    /// Four streams at once keep more reads in flight, as the kernels do.
    #[target_feature(enable = "avx2")]
    fn read(words: &[u64]) -> usize {
        let (lines, quarter) = (words.as_chunks::<8>().0, words.len() / 32);
        let mut sum = [0; 8];
        for index in 0..quarter {
            for line in [0, 1, 2, 3].map(|stream| &lines[stream * quarter + index]) {
                _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(64).cast());
                sum = std::array::from_fn(|n| sum[n] ^ line[n]);
            }
        }
        black_box(sum);
        size_of_val(words)
    }

    #[target_feature(enable = "avx2,fma")]
    fn multiply_add() -> usize {
        let (factor, mut sums) = black_box((_mm256_set1_ps(0.5), [_mm256_set1_ps(1.0); CHAINS]));
        for _ in 0..ROUNDS {
            sums.iter_mut().for_each(|sum| *sum = _mm256_fmadd_ps(*sum, factor, factor));
        }
        black_box(sums);
        ROUNDS * CHAINS * 8
    }

    #[target_feature(enable = "avx512f")]
    fn multiply_add_wide() -> usize {
        let (factor, mut sums) = black_box((_mm512_set1_ps(0.5), [_mm512_set1_ps(1.0); CHAINS]));
        for _ in 0..ROUNDS {
            sums.iter_mut().for_each(|sum| *sum = _mm512_fmadd_ps(*sum, factor, factor));
        }
        black_box(sums);
        ROUNDS * CHAINS * 16
    }

    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"), "this needs AVX2");
    let mut pages = memmap2::MmapMut::map_anon(1 << 29).expect("half a gibibyte is free");
    let _ = pages.advise(memmap2::Advice::HugePage);
    pages.fill(1);
    let memory: &[u64] = bytemuck::cast_slice(&pages);
    // SAFETY: the processor has the features.
    let bytes = rate(|n, threads| unsafe {
        read(&memory[n * memory.len() / threads..][..memory.len() / threads])
    });
    let is_wide = is_x86_feature_detected!("avx512bf16");
    // SAFETY: the same.
    let floats = rate(|_, _| unsafe { if is_wide { multiply_add_wide() } else { multiply_add() } });
    // A vector holds twice as many 16-bit numbers, but only AVX-512 multiplies BF16.
    let (bf16, levels) = (if is_wide { 2.0 * floats } else { floats }, 2.0 * floats);
    println!(
        r#"{{"bytes_per_second": {bytes:.0}, "bf16_products_per_second": {bf16:.0}, "integer_products_per_second": {levels:.0}}}"#
    );
}
