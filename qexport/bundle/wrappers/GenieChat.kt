// Chats with a qexport bundle, or embeds texts with one, through Qualcomm's Genie runtime and genie_jni.c.
package qexport

import java.io.File
import java.nio.ByteBuffer
import java.nio.CharBuffer
import java.nio.charset.CodingErrorAction

class PromptTooLongException(val tokens: Int, val limit: Int) :
    Exception("With the turns before it, the prompt has $tokens tokens, and at most $limit fit.")

/** Loading and asking take seconds, so call them on one background thread. */
class GenieChat(bundle: File) : AutoCloseable {
    private val firstTurn = File(bundle, "first_turn.txt").readText()
    private val laterTurn = File(bundle, "later_turn.txt").takeIf { it.exists() }?.readText()
    private val stopTokens = File(bundle, "stop_tokens.txt").readLines().filter { it != "" }
    private val limit = File(bundle, "longest_prompt.txt").readText().trim().toInt()
    private var dialog = Genie.openDialog(Genie.config(bundle))
    private var isFirst = true
    @Volatile private var isCancelled = false

    /**
     * Gives the answer to [onText] piece by piece. Returns false if it was cancelled, or if it
     * filled the context. A prompt that is too long leaves the conversation as it was.
     */
    @Synchronized
    fun ask(text: String, onText: (String) -> Unit): Boolean {
        check(dialog != 0L) { "The chat is closed." }
        require('\u0000' !in text) { "Genie would cut the text at its NUL character." }
        if (!isFirst && laterTurn == null) reset() // some templates take a single turn
        // Genie applies no chat template. The text goes where the turn's last placeholder is.
        val turn = if (isFirst) firstTurn else laterTurn!!
        val prompt = turn.substringBeforeLast("{prompt}") + text + turn.substringAfterLast("{prompt}")
        val tokens = Genie.countTokens(dialog, prompt.toByteArray())
        if (tokens > limit) throw PromptTooLongException(tokens, limit)

        val decoder = Charsets.UTF_8.newDecoder().onMalformedInput(CodingErrorAction.REPLACE)
        var unfinished = ByteArray(0) // a token can end in the middle of a character
        var isStart = true
        isCancelled = false
        isFirst = false
        return Genie.query(dialog, prompt.toByteArray()) { bytes ->
            val input = ByteBuffer.wrap(unfinished + bytes)
            val output = CharBuffer.allocate(input.capacity())
            decoder.decode(input, output, false)
            unfinished = input.array().copyOfRange(input.position(), input.limit())
            val piece = String(output.array(), 0, output.position())
            val shown = if (isStart) piece.removePrefix(" ") else piece
            isStart = isStart && piece == ""
            if (shown != "" && piece !in stopTokens && !isCancelled) onText(shown)
            !isCancelled
        } == 0
    }

    /** Ends the answer at its next token, from any thread. The conversation can go on. */
    fun cancel() {
        isCancelled = true
    }

    @Synchronized
    fun reset() {
        check(dialog != 0L) { "The chat is closed." }
        Genie.reset(dialog)
        isFirst = true
    }

    @Synchronized
    override fun close() {
        if (dialog != 0L) Genie.closeDialog(dialog)
        dialog = 0
    }
}

enum class TextKind { TEXT, QUERY, PASSAGE }

/** For an embedding model's bundle. Genie cuts the end of a text that is too long. */
class GenieEmbedder(private val bundle: File) : AutoCloseable {
    private var embedder = Genie.openEmbedder(Genie.config(bundle))

    @Synchronized
    fun embed(text: String, kind: TextKind = TextKind.TEXT): FloatArray {
        check(embedder != 0L) { "The embedder is closed." }
        require(text.isNotBlank() && '\u0000' !in text) { "The text is empty or has a NUL character." }
        val prefix = File(bundle, "${kind.name.lowercase()}_prefix.txt").readText()
        return Genie.embed(embedder, (prefix + text).toByteArray())
    }

    @Synchronized
    override fun close() {
        if (embedder != 0L) Genie.closeEmbedder(embedder)
        embedder = 0
    }
}

/** The functions of genie_jni.c. Texts cross as UTF-8, which JNI's strings are not. */
object Genie {
    init {
        System.loadLibrary("genie_jni")
    }

    fun interface OnPiece {
        /** Returns whether the answer should go on. */
        fun take(bytes: ByteArray): Boolean
    }

    /** Reads Genie's config, and makes absolute each value that names a file of the bundle. */
    fun config(bundle: File): ByteArray {
        val folder = bundle.absolutePath.replace("\\", "\\\\").replace("\"", "\\\"")
        val strings = Regex("\"((?:[^\"\\\\]|\\\\.)*)\"(\\s*:)?")
        return strings.replace(File(bundle, "genie_config.json").readText()) {
            val (value, colon) = it.destructured
            val isPath = colon == "" && value.any(Char::isLetter) && File(bundle, value).exists()
            if (isPath) "\"$folder/$value\"" else it.value
        }.toByteArray()
    }

    @JvmStatic external fun openDialog(config: ByteArray): Long
    @JvmStatic external fun countTokens(dialog: Long, prompt: ByteArray): Int
    @JvmStatic external fun query(dialog: Long, prompt: ByteArray, onPiece: OnPiece): Int
    @JvmStatic external fun reset(dialog: Long)
    @JvmStatic external fun closeDialog(dialog: Long)
    @JvmStatic external fun openEmbedder(config: ByteArray): Long
    @JvmStatic external fun embed(embedder: Long, text: ByteArray): FloatArray
    @JvmStatic external fun closeEmbedder(embedder: Long)
}
