// Match a query against a sample's prompt and label, by whole words in the singular or the plural.

// Digits are separate from letters, so that "12" matches "img012.png".
const WORD_PATTERN = /\p{L}[\p{L}\p{M}]*|\p{N}+|\p{Extended_Pictographic}/gu;
// Spaces do not delimit the words of these scripts, so they match as substrings.
const UNSEGMENTED_SCRIPT_PATTERN = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}ー]+/gu;
// Every rule that matches gives a valid plural, as in "mangos" and "mangoes".
const PLURAL_RULES = [
  [/(\p{L}[^\P{L}s])$/u, "$1s"],
  [/(s|x|z|ch|sh|\p{L}{2}o)$/u, "$1es"],
  [/([^aeiou])y$/, "$1ies"],
  [/(l|ea|oa|ar|ie|oo)f$/, "$1ves"],
  [/(kni|wi|li)fe$/, "$1ves"],
  [/(cact|fung|octop)us$/, "$1i"],
  [/man$/, "men"],
  [/person$/, "people"],
  [/child$/, "children"],
  [/mouse$/, "mice"],
  [/^(f|g|t)oo(t|se|th)$/, "$1ee$2"],
  [/^ox$/, "oxen"],
];

const sampleWordsCache = new WeakMap();

/** Split text into lowercase words, without accents or leading zeros. */
function splitIntoWords(text) {
  const unaccentedText = text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").normalize("NFC");
  const spacedText = unaccentedText.toLowerCase().replace(UNSEGMENTED_SCRIPT_PATTERN, " $& ");
  return (spacedText.match(WORD_PATTERN) ?? []).map((word) => word.replace(/^0+(?=\d)/, ""));
}

function listPlurals(word) {
  const rules = PLURAL_RULES.filter(([pattern]) => pattern.test(word));
  return rules.map(([pattern, replacement]) => word.replace(pattern, replacement));
}

function getSampleWords(sample) {
  if (!sampleWordsCache.has(sample)) sampleWordsCache.set(sample, splitIntoWords(`${sample.prompt ?? ""} ${sample.label}`));
  return sampleWordsCache.get(sample);
}

function createWordMatcher(queryWord) {
  if (queryWord.match(UNSEGMENTED_SCRIPT_PATTERN)) return (word) => word.includes(queryWord);
  const queryForms = [queryWord, ...listPlurals(queryWord)];
  // Comparing the first letters avoids applying the rules to most words.
  return (word) => word[0] === queryWord[0] && (queryForms.includes(word) || listPlurals(word).includes(queryWord));
}

/** Return a predicate that tests whether a sample has every word of `query`. */
function createSampleMatcher(query) {
  const wordMatchers = splitIntoWords(query ?? "").map(createWordMatcher);
  return (sample) => wordMatchers.every((matchesWord) => getSampleWords(sample).some(matchesWord));
}
