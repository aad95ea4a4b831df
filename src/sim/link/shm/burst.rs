//! Telling a lone read or write, which is carried out at once, from one of a burst, which can wait to share a system call.

/// So many posts after a poll are carried out at once: enough for data and its flag.
const PROMPT_POSTS: u32 = 2;
/// After so many runs in a row of `LONG_RUN` posts or more between two polls, those first ones count as a burst's too.
const LONG_RUNS: u32 = 4;
const LONG_RUN: u32 = 16;
/// When the timer has had to finish a burst, this many more posts are carried out at once. They cost about as
/// much as that wait did.
const PROMPT_AFTER_TIMER: u32 = 512;

/// The recent posts to one peer.
#[derive(Default)]
pub struct Bursts {
    /// How many polls had been made before the last post. The posts between two polls are a run.
    polls: u64,
    /// In this run.
    posts: u32,
    long_runs: u32,
    /// What is left of `PROMPT_AFTER_TIMER` at the start of this run.
    after_timer: u32,
}

impl Bursts {
    /// Counts a post that follows so many polls of its queue pair. True if it is one of a burst.
    #[inline(always)]
    pub fn note_post(&mut self, polls: u64) -> bool {
        if self.polls != polls {
            self.long_runs = if self.posts < LONG_RUN { 0 } else { self.long_runs.saturating_add(1) };
            self.after_timer = self.after_timer.saturating_sub(self.posts);
            (self.polls, self.posts) = (polls, 0);
        }
        self.posts = self.posts.saturating_add(1);
        self.posts > self.after_timer && (self.posts > PROMPT_POSTS || self.long_runs >= LONG_RUNS)
    }

    /// Call when the timer has had to finish a burst.
    pub fn note_timer(&mut self) {
        (self.posts, self.long_runs, self.after_timer) = (0, 0, PROMPT_AFTER_TIMER);
    }
}

#[cfg(test)]
mod tests {
    use super::Bursts;

    /// Polls, and makes so many posts. Gives how many of them were not to wait.
    fn prompt(bursts: &mut Bursts, posts: usize) -> usize {
        let polls = bursts.polls + 1;
        (0..posts).filter(|_| !bursts.note_post(polls)).count()
    }

    #[test]
    fn the_first_two_posts_wait_only_after_four_long_runs() {
        let mut bursts = Bursts::default();
        let runs = [1, 15, 16, 16, 16, 16, 16, 1, 1, 16];
        assert_eq!(runs.map(|posts| prompt(&mut bursts, posts)), [1, 2, 2, 2, 2, 2, 0, 0, 1, 2]);
    }

    #[test]
    fn after_the_timer_512_posts_do_not_wait_however_many_polls_come_between() {
        let mut bursts = Bursts::default();
        bursts.note_timer();
        assert_eq!([300, 10, 300, 300].map(|posts| prompt(&mut bursts, posts)), [300, 10, 202, 2]);
    }
}
