#!/usr/bin/env bash
# Set up, then run a whole pipeline. Run the same command again to carry on after a stop.
#
#   bash run_all.sh                    the synthetic demo: a few minutes on 2 CPU cores
#   bash run_all.sh test               the tests
#   bash run_all.sh photos DIR ...     your own class folders -> a calibrated detector (--help lists the flags)
#   bash run_all.sh domains DIR ...    the open-set detector beside its plain peers, with classes held out (docs/open-set.md)
#   bash run_all.sh imagenet ...       SCT and SCT+APT on the paper's data (the preset "apt")
#   bash run_all.sh PRESET ...         apt, main, baselines, openood, table1 to table5, fig4a, fig4b, fig5, fig5c or fig5d,
#                                      on the paper's data or your folders (experiments.py --help)
#   bash run_all.sh fig6 ...           ALK's foreground on your photos, Figs. 2 and 6
#   bash run_all.sh aplgos-demo        the object detectors APLGOS, VOS and plain on synthetic scenes, on a CPU
#   bash run_all.sh aplgos-voc         the same on the PASCAL VOC benchmark in DATA (docs/aplgos.md)
#   bash run_all.sh benchmark ...      speed beside stock CLIP
#   bash run_all.sh setup              only make the environment
#
# OUTPUT  where results go (default: ./output)
# DATA    the paper's data root, in place of --data
# SEEDS   of the aplgos commands (default: 1 for the demo, "1 2 3" for VOC)
# PYTHON  an interpreter that has the dependencies (default: make and use .venv beside this file)
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
output=${OUTPUT:-output}
command=${1:-demo}
shift || true

setup() {
    [[ -n ${PYTHON:-} ]] && return
    PYTHON=$here/.venv/bin/python
    cmp -s "$here/pyproject.toml" "$here/.venv/installed.toml" && return
    python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: python3 must be 3.11 or later.")'
    echo "Installing into $here/.venv"
    python3 -m venv "$here/.venv"
    "$PYTHON" - "$here/pyproject.toml" > "$here/.venv/requirements.txt" <<'EOF'
import pathlib, sys, tomllib
project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
print(*project["dependencies"], *sum(project["optional-dependencies"].values(), []), sep="\n")
EOF
    "$PYTHON" -m pip install --quiet -r "$here/.venv/requirements.txt"
    cp "$here/pyproject.toml" "$here/.venv/installed.toml"
}

stage() {  # -P: nothing is imported from the folder that the user is in
    setup
    PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" -P -m "$@"
}

demo() {  # flags such as --backbone and --device go to each stage that loads CLIP
    local out=$output/demo
    local data=$out/data
    local model=(--cache "$out/cache" "$@")
    local tests=(--id "$data/val" --ood "$data/ood/look-alike" "$data/ood/unrelated")
    local training=(--train "$data/train" --views 4 --epochs 50 --second-encoder none "${model[@]}")
    stage tools.make_demo --output "$data"
    stage build_aux --source "$data/pool" "${tests[@]}" --output "$out/aux.txt" "${model[@]}"
    stage train_apt "${training[@]}" --output "$out/sct"
    stage train_apt "${training[@]}" --aux "$out/aux.txt" --output "$out/sct-apt"
    stage eval_glmcm "$out/sct" "$out/sct-apt" --zero-shot "${tests[@]}" --output "$out/results" "${model[@]}"
    stage report "$out/results"
    echo "These are synthetic pictures and one seed: they show that the stages work, not which method is best."
}

experiment() {
    local data=()
    [[ -n ${DATA:-} && " $* " != *" --train"* ]] && data=(--data "$DATA")
    stage experiments "$1" --output "$output/experiments" ${data[@]+"${data[@]}"} "${@:2}"
}

is_preset() {  # needs no library, so a slip is answered before the install
    local check='import sys; from apt_ood.paper.presets import PRESETS; sys.exit(sys.argv[1] not in PRESETS)'
    PYTHONPATH=$here "${PYTHON:-python3}" -P -c "$check" "$1"
}

object_detectors() {  # OUT SEEDS, with the arrays training and tests
    local runs=() method seed
    for seed in $2; do
        for method in plain vos aplgos; do
            runs+=("$1/$method-seed$seed")
            stage train_aplgos "${training[@]}" --method "$method" --seed "$seed" --output "$1/$method-seed$seed"
        done
    done
    stage eval_aplgos "${runs[@]}" "${tests[@]}" --output "$1/results"
}

aplgos_demo() {  # flags go to train_aplgos.py
    local data=$output/scenes/data
    local tests=(--id "$data/test.json" --ood "$data/unknown")
    local training=(
        --train "$data/train.json" --trunk resnet18.a1_in1k --size 128 --fpn-width 64 --head-width 256
        --proposals 64 --rois 32 --batch-size 8 --micro-batch 8 --steps 300 --warmup-steps 50 --detector-steps 100 --prompt-steps 70
        --queue 200 --prompt-queue 50 --lr 0.001 "$@"
    )
    stage tools.make_scenes --output "$data"
    object_detectors "$output/scenes" "${SEEDS:-1}"
}

aplgos_voc() {  # flags go to train_aplgos.py
    local voc=${DATA:?set DATA to the folder that holds VOC_0712_converted, COCO and OpenImages}/VOC_0712_converted
    local coco=$DATA/COCO open_images=$DATA/OpenImages/ood_classes_rm_overlap path
    local training=(--train "$voc/voc0712_train_all.json" "$voc/JPEGImages" "$@")
    local tests=(
        --id "$voc/val_coco_format.json" "$voc/JPEGImages"
        --ood "$coco/annotations/instances_val2017_ood_rm_overlap.json" "$coco/val2017"
        --ood "$open_images/COCO-Format/val_coco_format.json" "$open_images/images"
    )
    for path in "${tests[@]}"; do
        [[ $path == --* || -e $path ]] || { echo "error: $path is missing. See docs/aplgos.md." >&2; exit 1; }
    done
    object_detectors "$output/voc" "${SEEDS:-1 2 3}"
}

usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"; }

case $command in
    demo) demo "$@" ;;
    setup) setup ;;
    test) setup; cd "$here"; "$PYTHON" -m pytest --numprocesses=2 --dist=loadfile "$@" ;;
    photos) stage tools.own_photos --output "$output/photos" "$@" ;;
    fig2 | fig6) stage tools.show_regions --output "$output/$command.png" "$@" ;;
    domains) stage tools.domains --output "$output/domains" "$@" ;;
    aplgos-demo) aplgos_demo "$@" ;;
    aplgos-voc) aplgos_voc "$@" ;;
    benchmark) stage tools.benchmark "$@" ;;
    imagenet) experiment apt "$@" ;;
    -h | --help | help) usage ;;
    *)
        is_preset "$command" || { echo "error: there is no command '$command'." >&2; usage >&2; exit 2; }
        experiment "$command" "$@"
        ;;
esac
